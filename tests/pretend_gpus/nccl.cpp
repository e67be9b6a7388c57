// NCCL's API over Unix sockets. It blocks where NCCL blocks, and logs in the words of NCCL 2.27.
#define __CUDA_FP16_H__  // nccl.h includes these three, which need headers that the wheels lack
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <fcntl.h>
#include <ifaddrs.h>
#include <nccl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdarg>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "pretend.h"

namespace {

using Address = uint64_t;  // names a socket in the abstract namespace
using Bytes = std::vector<char>;
constexpr int TICK_MS = 20;

struct Peer {
  int rank, ranks, gpu, color, key;
  uint64_t host;
  Address address;
};
enum Kind { AllReduce, Broadcast, Reduce, AllGather, ReduceScatter, Send, Recv };
const char* KINDS[] = {"AllReduce", "Broadcast", "Reduce", "AllGather", "ReduceScatter"};
enum Purpose { Collectives, PointToPoint, Farewell, FirstSplit };

struct Call {
  Kind kind;
  const char* from;
  char* to;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int other;  // the root or the peer
  ncclComm_t comm;
  cudaStream_t stream;
};

}  // namespace

struct ncclComm {
  int rank, device, listener, splits = 0;
  std::vector<Peer> peers;
  std::map<std::pair<int, int>, int> out, in;  // sockets by purpose and peer
  std::map<std::pair<int, int>, bool> met;     // by kind of use and peer
  std::atomic<bool> aborted{false};
  std::atomic<ncclResult_t> error{ncclSuccess};
  std::atomic<int> running{0}, in_graphs{0};
  cudaEvent_t last = nullptr;
  void* buffers = nullptr;
  std::vector<void*> peer_buffers;
  int wreck = -1;  // on the fragile GPU, the file that a death would leave behind
  int size() const { return peers.size(); }
};

namespace {

// The log

std::string variable(const char* name) { return getenv(name) ?: ""; }
char last_warning[1024];

struct Log {
  std::string level = variable("NCCL_DEBUG"), systems = variable("NCCL_DEBUG_SUBSYS");
  bool info = !strcasecmp(level.c_str(), "INFO") || !strcasecmp(level.c_str(), "TRACE");
  bool warn = info || !strcasecmp(level.c_str(), "WARN");
  char host[256] = {};
  FILE* file = stdout;
  Log() {
    gethostname(host, sizeof host - 1);
    *strchrnul(host, '.') = 0;
    std::string path = variable("NCCL_DEBUG_FILE");
    for (auto [mark, text] : {std::pair{"%h", std::string(host)}, {"%p", std::to_string(getpid())}})
      for (size_t at; (at = path.find(mark)) != path.npos;) path.replace(at, 2, text);
    if (FILE* opened = warn && !path.empty() ? fopen(path.c_str(), "we") : nullptr) setbuf(file = opened, nullptr);
  }
};

// A `where` with a colon is a warning's place in NCCL's source. Any other is the subsystem of an INFO line.
__attribute__((format(printf, 2, 3))) void say(const char* where, const char* format, ...) {
  static Log& log = *new Log;
  char text[1024], stamp[32];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  int device = 0;
  cudaGetDevice(&device);
  const char* systems = log.systems.empty() ? "INIT,BOOTSTRAP,ENV" : log.systems.c_str();
  if (strchr(where, ':')) {
    strcpy(last_warning, text);
    time_t now = time(nullptr);
    strftime(stamp, sizeof stamp, "%F %T", localtime(&now));
    if (log.warn)
      fprintf(log.file, "\n[%s] %s:%d:%d [%d] %s NCCL WARN %s\n", stamp, log.host, getpid(), gettid(), device, where,
              text);
  } else if (log.info && (!*where || strcasestr(systems, where) || strcasestr(systems, "ALL"))) {
    fprintf(log.file, "%s:%d:%d [%d] NCCL INFO %s\n", log.host, getpid(), gettid(), device, text);
  } else if (!*where && !log.level.empty()) {
    fprintf(log.file, "%s\n", text);
  }
}

// No interface is used, but NCCL_SOCKET_IFNAME must name one.
ncclResult_t find_interface() {
  static std::string found;
  if (!found.empty()) return ncclSuccess;
  std::string wanted = variable("NCCL_SOCKET_IFNAME");
  if (!wanted.empty()) say("ENV", "NCCL_SOCKET_IFNAME set by environment to %s", wanted.c_str());
  bool exclude = wanted.empty() || wanted[0] == '^', exact = wanted.find('=') != wanted.npos;
  ifaddrs* all;
  getifaddrs(&all);
  for (ifaddrs* each = all; each && found.empty(); each = each->ifa_next) {
    std::istringstream words(wanted.substr(std::min(wanted.find_first_not_of("^="), wanted.size())));
    std::string name = each->ifa_name;
    bool named = false;
    for (std::string word; getline(words, word, ',');) named |= exact ? name == word : name.rfind(word, 0) == 0;
    if (named != exclude) found = name;
  }
  freeifaddrs(all);
  if (found.empty()) return say("bootstrap.cc:115", "Bootstrap : no socket interface found"), ncclInvalidUsage;
  say("BOOTSTRAP", "Bootstrap: Using %s:127.0.0.1<0>", found.c_str());
  return ncclSuccess;
}

// Sockets

int with_address(Address address, int (*action)(int, const sockaddr*, socklen_t)) {
  sockaddr_un name{AF_UNIX};
  snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "pretend-nccl-%lx", address);
  int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  return action(fd, reinterpret_cast<sockaddr*>(&name), sizeof name) ? (close(fd), -1) : fd;
}

int listen_somewhere(Address* address) {
  (void)!getrandom(address, sizeof *address, 0);
  int fd = with_address(*address, bind);
  listen(fd, 1024);
  return fd;
}

// Each sleep is one step longer than the last, so by default NCCL gives up on a peer that is gone after 59.5 s.
int reach(Address address) {
  long retries = pretend::setting("NCCL_SOCKET_RETRY_CNT", 34);
  long step_ms = pretend::setting("NCCL_SOCKET_RETRY_SLEEP_MSEC", 100);
  std::string port = std::to_string(32768 + address % 28000);
  std::string refused = "socketPollConnect: connect to 127.0.0.1<" + port + "> returned Connection refused";
  for (long attempt = 1;; attempt++) {
    if (int fd = with_address(address, connect); fd >= 0) return fd;
    if (attempt == retries + 1) break;
    say("INIT", "%s, retrying (%ld/%ld) after sleep for %ld msec", refused.c_str(), attempt, retries,
        attempt * step_ms);
    std::this_thread::sleep_for(std::chrono::milliseconds(attempt * step_ms));
  }
  say("misc/socket.cc:577", "%s, exceeded error retry count after %ld attempts", refused.c_str(), retries + 1);
  return -1;
}

bool readable(int fd, ncclComm_t comm) {
  for (pollfd waiting{fd, POLLIN}; !comm || !comm->aborted;)
    if (poll(&waiting, 1, comm ? TICK_MS : -1) > 0) return true;
  return false;
}

template <class T>
bool put(int fd, const T& value) {
  return send(fd, &value, sizeof value, MSG_NOSIGNAL) == sizeof value;
}
template <class T>
bool get(int fd, T& value, ncclComm_t comm) {
  return readable(fd, comm) && recv(fd, &value, sizeof value, MSG_WAITALL) == sizeof value;
}

int link_to(ncclComm_t comm, int purpose, int peer) {
  if (!comm->out.count({purpose, peer})) {
    int fd = reach(comm->peers[peer].address);
    if (fd < 0 || !put(fd, std::pair{purpose, comm->rank})) return -1;
    comm->out[{purpose, peer}] = fd;
  }
  return comm->out[{purpose, peer}];
}

// Waits for ever for a peer that does not come.
int link_from(ncclComm_t comm, int purpose, int peer) {
  while (!comm->in.count({purpose, peer})) {
    if (!readable(comm->listener, comm)) return -1;
    int fd = accept4(comm->listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (std::pair<int, int> from; get(fd, from, comm)) comm->in[from] = fd;
  }
  return comm->in[{purpose, peer}];
}

// Making and ending communicators

void be_root(int listener) {
  std::map<int, std::pair<int, Peer>> joined;
  for (Peer peer{.ranks = 1}; int(joined.size()) < peer.ranks;) {
    int fd = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC), expected = peer.ranks;
    if (!get(fd, peer, nullptr)) continue;
    if (!joined.empty() && peer.ranks != expected)
      return say("bootstrap.cc:315",
                 "Bootstrap Root : mismatch in info from procs, nranks %d vs %d, nroots 1 vs 1, iroot 0 vs 0", expected,
                 peer.ranks),
             void(close(listener));
    if (!joined.insert({peer.rank, {fd, peer}}).second)
      return say("bootstrap.cc:322", "Bootstrap Root : rank %d of %d ranks has already checked in", peer.rank,
                 peer.ranks),
             void(close(listener));
  }
  close(listener);
  for (auto& [rank, to] : joined) {
    for (auto& [other, about] : joined) put(to.first, about.second);
    close(to.first);
  }
}

ncclComm_t new_comm(int device, Peer* me) {
  auto comm = new ncclComm{me->rank, device, listen_somewhere(&me->address)};
  me->gpu = pretend::physical(device);
  me->host = std::hash<std::string>()(variable("NCCL_HOSTID"));
  return comm;
}

bool local(ncclComm_t comm, int peer) { return comm->peers[peer].host == comm->peers[comm->rank].host; }
long bus_id(int gpu) { return long(pretend::bus(gpu)) << 12; }

void announce(ncclComm_t comm, const char* api, int ranks, const char* stage) {
  int gpu = pretend::physical(comm->device);
  say("INIT", "%s comm %p rank %d nranks %d cudaDev %d nvmlDev %d busId %lx commId 0x%lx - Init %s", api, comm,
      comm->rank, ranks, comm->device, gpu, bus_id(gpu), uintptr_t(comm), stage);
}

std::string wreck_path(ncclComm_t comm) {
  return pretend::ledgers() + "/comm-" + std::to_string(comm->peers[comm->rank].address);
}

ncclResult_t complete(ncclComm_t comm, const char* api) {
  std::map<uint64_t, int> hosts;
  int local_rank = 0;
  for (int peer = 0; peer < comm->size(); peer++) {
    int gpu = comm->peers[peer].gpu;
    if (peer != comm->rank && local(comm, peer) && gpu == comm->peers[comm->rank].gpu)
      return say("init.cc:737", "Duplicate GPU detected : rank %d and rank %d both on CUDA device %lx", comm->rank,
                 peer, bus_id(gpu)),
             ncclInvalidUsage;
    hosts[comm->peers[peer].host]++;
    local_rank += peer < comm->rank && local(comm, peer);
  }
  for (int peer = 0; peer < comm->size(); peer++)
    if (peer != comm->rank && link_to(comm, Farewell, peer) < 0) return ncclRemoteError;
  for (int peer = 0; peer < comm->size(); peer++)
    if (peer != comm->rank && link_from(comm, Farewell, peer) < 0) return ncclInternalError;
  long cost_ms = pretend::setting("PRETEND_INIT_MS_PER_RANK", 0) * comm->size() / (strstr(api, "Split") ? 4 : 1);
  std::this_thread::sleep_for(std::chrono::milliseconds(cost_ms));
  if (cudaMalloc(&comm->buffers, pretend::setting("PRETEND_COMM_MIB", 256) << 20))
    return say("include/alloc.h:228", "Cuda failure 2 'out of memory'"), cudaGetLastError(), ncclUnhandledCudaError;
  if (comm->peers[comm->rank].gpu == pretend::setting("PRETEND_FRAGILE_GPU", -1))
    flock(comm->wreck = open(wreck_path(comm).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0644), LOCK_EX);
  cudaEventCreateWithFlags(&comm->last, cudaEventDisableTiming);
  say("INIT", "comm %p rank %d nRanks %d nNodes %zu localRanks %d localRank %d MNNVL 0", comm, comm->rank, comm->size(),
      hosts.size(), hosts[comm->peers[comm->rank].host], local_rank);
  announce(comm, api, comm->size(), "COMPLETE");
  return ncclSuccess;
}

ncclResult_t init(const char* api, ncclComm_t* made, int ranks, const ncclUniqueId& id, int rank) {
  int device, driver;
  *made = nullptr;
  if (ncclResult_t result = find_interface()) return result;
  if (cudaError_t error = cudaFree(nullptr))
    return say("init.cc:1786", "Cuda failure '%s'", cudaGetErrorString(error)), ncclUnhandledCudaError;
  cudaGetDevice(&device), cudaDriverGetVersion(&driver);
  static std::once_flag first;
  std::call_once(first, [&] {
    say("INIT", "cudaDriverVersion %d", driver);
    say("", "NCCL version %d.%d.%d+cuda%d.%d", NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH, CUDART_VERSION / 1000,
        CUDART_VERSION % 1000 / 10);
    say("INIT", "NET/Socket : Using [0]lo:127.0.0.1<0>");
  });
  if (rank < 0 || rank >= ranks)
    return say("init.cc:1791", "Invalid rank requested : %d/%d", rank, ranks), ncclInvalidArgument;
  Peer me{rank, ranks};
  ncclComm_t comm = new_comm(device, &me);
  say("INIT", "Using network Socket");
  announce(comm, api, ranks, "START");
  if (rank == ranks - 1 && me.address % 100 < uint64_t(pretend::setting("PRETEND_INIT_HANGS_PERCENT", 0)))
    for (;;) pause();
  Address address;
  memcpy(&address, id.internal, sizeof address);
  int root = reach(address);
  if (root < 0 || !put(root, me)) return ncclRemoteError;
  comm->peers.resize(ranks);
  for (Peer& peer : comm->peers)
    while (!get(root, peer, comm)) pause();  // nobody tells a rank that the root is gone
  close(root);
  ncclResult_t result = complete(comm, api);
  if (!result) *made = comm;
  return result;
}

void await_zero(std::atomic<int>& count) {
  while (count) usleep(1000);
}

void end(ncclComm_t comm, bool abort) {
  if (abort) comm->aborted = true;
  await_zero(comm->running), await_zero(comm->in_graphs);
  close(comm->listener);
  for (auto [key, fd] : comm->out) close(fd);
  // NCCL's manual calls a destroy collective among the ranks of a node, though it does not always wait.
  for (int peer = 0; peer < comm->size() && !abort && pretend::setting("PRETEND_DESTROY_WAITS", 1); peer++)
    if (peer != comm->rank && local(comm, peer)) readable(comm->in[{Farewell, peer}], comm);
  for (auto [key, fd] : comm->in) close(fd);
  cudaFree(comm->buffers);
  for (void* buffer : comm->peer_buffers) cudaFree(buffer);
  if (comm->wreck >= 0) unlink(wreck_path(comm).c_str()), close(comm->wreck);
  say("INIT", "comm %p rank %d nranks %d cudaDev %d busId %lx - %s COMPLETE", comm, comm->rank, comm->size(),
      comm->device, bus_id(comm->peers[comm->rank].gpu), abort ? "Abort" : "Destroy");
}

// Arithmetic. Every rank adds in the order of the ranks, so all get the same bits.

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(float value) {
    uint32_t all;
    memcpy(&all, &value, 4);
    bits = value != value ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t all = uint32_t(bits) << 16;
    float value;
    memcpy(&value, &all, 4);
    return value;
  }
};

template <class T, class Wide = T>
void combine(const std::vector<Bytes>& parts, const Call& call) {
  for (size_t i = 0; i < call.count; i++) {
    T result = reinterpret_cast<const T*>(parts[0].data())[i];
    for (size_t rank = 1; rank < parts.size(); rank++) {
      Wide a = result, b = reinterpret_cast<const T*>(parts[rank].data())[i];
      result = T(call.op == ncclProd  ? a * b
                 : call.op == ncclMax ? std::max(a, b)
                 : call.op == ncclMin ? std::min(a, b)
                                      : a + b);
    }
    reinterpret_cast<T*>(call.to)[i] = call.op == ncclAvg ? T(Wide(result) / Wide(parts.size())) : result;
  }
}

const struct {
  size_t width;
  void (*combine)(const std::vector<Bytes>&, const Call&);
} TYPES[] = {{1, combine<int8_t>},  {1, combine<uint8_t>},        {4, combine<int32_t>},         {4, combine<uint32_t>},
             {8, combine<int64_t>}, {8, combine<uint64_t>},       {2, combine<_Float16, float>}, {4, combine<float>},
             {8, combine<double>},  {2, combine<Bfloat16, float>}};

size_t bytes(const Call& call) { return call.count * TYPES[call.type].width; }

// Moving data

const char* transport(ncclComm_t comm, int peer) {
  if (local(comm, peer) && !pretend::setting("NCCL_P2P_DISABLE", 0)) return "P2P/CUMEM";
  return local(comm, peer) && !pretend::setting("NCCL_SHM_DISABLE", 0) ? "SHM/direct/direct" : "NET/Socket/0";
}

bool broken(ncclComm_t comm, int peer) {
  auto [low, high] = std::minmax(comm->peers[comm->rank].gpu, comm->peers[peer].gpu);
  std::string which = variable("PRETEND_BROKEN_P2P"), a = std::to_string(low), b = std::to_string(high);
  return *transport(comm, peer) == 'P' && (which == a + "+" + b || which == a || which == b);
}

struct Header {
  uint64_t kind, bytes;
};
struct Transfer {
  int fd, peer;
  bool sending;
  char* data;
  Header expected, header = expected;
  size_t done = 0;
  bool stuck = false;
};

// Like a kernel, it ends only when all is moved or the communicator is aborted. Only a network notices a lost peer.
bool move(ncclComm_t comm, std::vector<Transfer> transfers) {
  while (!transfers.empty() && !comm->aborted) {
    std::vector<pollfd> waits;
    for (Transfer& t : transfers) {
      bool behind = std::any_of(transfers.data(), &t, [&](Transfer& other) { return other.fd == t.fd; });
      waits.push_back({behind || t.stuck || broken(comm, t.peer) ? -1 : t.fd, short(t.sending ? POLLOUT : POLLIN)});
    }
    poll(waits.data(), waits.size(), TICK_MS);
    for (int i = transfers.size(); i--;) {
      Transfer& t = transfers[i];
      if (!waits[i].revents) continue;
      bool head = t.done < sizeof t.header;
      char* at = head ? reinterpret_cast<char*>(&t.header) + t.done : t.data + t.done - sizeof t.header;
      size_t left = sizeof t.header + (head ? 0 : t.expected.bytes) - t.done;
      ssize_t moved =
          t.sending ? send(t.fd, at, left, MSG_DONTWAIT | MSG_NOSIGNAL) : recv(t.fd, at, left, MSG_DONTWAIT);
      if (moved < 0 && (errno == EAGAIN || errno == EINTR)) continue;
      if (moved <= 0 && *transport(comm, t.peer) == 'N' && !comm->error.exchange(ncclRemoteError))
        say("misc/socket.cc:71", "socketProgress: Connection closed by remote peer localhost<%lu>",
            32768 + comm->peers[t.peer].address % 28000);
      t.stuck = moved <= 0 || ((t.done += moved) >= sizeof t.header && memcmp(&t.header, &t.expected, sizeof t.header));
      if (!t.stuck && t.done == sizeof t.header + t.expected.bytes) transfers.erase(transfers.begin() + i);
    }
  }
  return transfers.empty();
}

struct Links {
  std::vector<int> out, in;
};  // by peer; a copy, because the host may be adding others

void run_collective(const Call& call, const Links& links) {
  ncclComm_t comm = call.comm;
  size_t size = bytes(call);
  auto flows = [&](int from, int to) {
    return call.kind == Broadcast ? from == call.other : call.kind != Reduce || to == call.other;
  };
  auto source = [&](int to) { return const_cast<char*>(call.from) + (call.kind == ReduceScatter ? to * size : 0); };
  std::vector<Bytes> parts(comm->size());
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm->size(); peer++) {
    if (flows(peer, comm->rank))
      parts[peer] = peer == comm->rank ? Bytes(source(peer), source(peer) + size) : Bytes(size);
    if (peer == comm->rank) continue;
    if (flows(comm->rank, peer)) transfers.push_back({links.out[peer], peer, true, source(peer), {call.kind, size}});
    if (flows(peer, comm->rank))
      transfers.push_back({links.in[peer], peer, false, parts[peer].data(), {call.kind, size}});
  }
  if (!move(comm, transfers)) return;
  std::this_thread::sleep_for(std::chrono::microseconds(pretend::setting("PRETEND_CALL_US", 0)));
  if (call.kind == Broadcast)
    memcpy(call.to, parts[call.other].data(), size);
  else if (call.kind == AllGather)
    for (int peer = 0; peer < comm->size(); peer++) memcpy(call.to + peer * size, parts[peer].data(), size);
  else if (flows(0, comm->rank))
    TYPES[call.type].combine(parts, call);
}

// Since 2.22 links are made on first use, and the caller waits for its peers to do the same.
ncclResult_t make_links(const std::vector<Call>& calls) {
  struct Wanted {
    ncclComm_t comm;
    int purpose, peer;
    bool sending;
  };
  std::vector<Wanted> wanted;
  for (const Call& call : calls)
    for (int peer = 0; peer < call.comm->size(); peer++)
      for (bool sending : {true, false}) {
        int purpose = call.kind >= Send ? PointToPoint : Collectives;
        bool used =
            purpose == Collectives ? peer != call.comm->rank : peer == call.other && sending == (call.kind == Send);
        if (used && !std::exchange(call.comm->met[{2 * purpose + sending, peer}], true))
          wanted.push_back({call.comm, purpose, peer, sending});
      }
  char ready = 1;
  for (auto [comm, purpose, peer, sending] : wanted) {
    if (!sending) continue;
    if (link_to(comm, purpose, peer) < 0) return ncclRemoteError;
    if (long mib = purpose == PointToPoint && peer != comm->rank ? pretend::setting("PRETEND_PEER_MIB", 0) : 0)
      if (cudaMalloc(&comm->peer_buffers.emplace_back(), mib << 20)) return ncclUnhandledCudaError;
    const char* via = transport(comm, peer);
    if (peer != comm->rank)
      say("INIT", "Channel 00%s : %d[%d] -> %d[%d] %svia %s",
          *via == 'S' ? ""
          : purpose   ? "/1"
                      : "/0",
          comm->rank, comm->peers[comm->rank].gpu, peer, comm->peers[peer].gpu, *via == 'N' ? "[send] " : "", via);
  }
  for (auto [comm, purpose, peer, sending] : wanted)
    if (!sending && !put(link_from(comm, purpose, peer), ready))
      return comm->aborted ? ncclInternalError : ncclRemoteError;
  for (auto [comm, purpose, peer, sending] : wanted)
    if (sending && !get(link_to(comm, purpose, peer), ready, comm))
      return comm->aborted ? ncclInternalError : ncclRemoteError;
  return ncclSuccess;
}

// NCCL sends a short message as one line of 8 bytes, so within a line the two sides need not agree on the size.
void move_in_lines(ncclComm_t comm, const std::vector<Transfer>& exchanges) {
  std::vector<Transfer> padded = exchanges;
  std::vector<uint64_t> lines(exchanges.size());
  auto is_short = [&](size_t i) { return exchanges[i].expected.bytes && exchanges[i].expected.bytes < sizeof lines[i]; };
  for (size_t i = 0; i < exchanges.size(); i++) {
    if (!is_short(i)) continue;
    memcpy(&lines[i], exchanges[i].data, exchanges[i].expected.bytes);
    padded[i].data = reinterpret_cast<char*>(&lines[i]);
    padded[i].header.bytes = padded[i].expected.bytes = sizeof lines[i];
  }
  move(comm, padded);
  for (size_t i = 0; i < exchanges.size(); i++)
    if (is_short(i) && !exchanges[i].sending) memcpy(exchanges[i].data, &lines[i], exchanges[i].expected.bytes);
}

// One communicator's share of a group becomes one piece of work, ordered behind the communicator's previous one.
void launch(ncclComm_t comm, const std::vector<Call>& calls) {
  std::vector<Call> collectives;
  std::vector<Transfer> exchanges;
  Links links;
  for (const Call& call : calls) {
    if (call.kind == Send)
      exchanges.push_back(
          {comm->out[{PointToPoint, call.other}], call.other, true, const_cast<char*>(call.from), {Send, bytes(call)}});
    else if (call.kind == Recv)
      exchanges.push_back({comm->in[{PointToPoint, call.other}], call.other, false, call.to, {Send, bytes(call)}});
    else
      collectives.push_back(call);
  }
  for (int peer = 0; peer < comm->size() && !collectives.empty(); peer++) {
    links.out.push_back(peer == comm->rank ? -1 : comm->out[{Collectives, peer}]);
    links.in.push_back(peer == comm->rank ? -1 : comm->in[{Collectives, peer}]);
  }
  for (const Call& call : collectives) {
    size_t size = bytes(call);
    if (!comm->rank)
      say("TUNING", "%s: %zu Bytes -> Algo RING proto %s channel{Lo..Hi}={0..0}", KINDS[call.kind], size,
          size < 1 << 20 ? "LL" : "SIMPLE");
  }
  cudaStream_t stream = calls[0].stream;
  bool captured = pretend::capturing(stream);
  std::atomic<int>* count = captured ? &comm->in_graphs : &comm->running;
  ++*count;
  std::shared_ptr<void> alive(nullptr, [count](void*) { --*count; });
  if (!captured) cudaStreamWaitEvent(stream, comm->last);
  pretend::enqueue(stream, [alive, comm, collectives, exchanges, links] {
    for (const Call& call : collectives) run_collective(call, links);
    move_in_lines(comm, exchanges);
  });
  if (!captured) cudaEventRecord(comm->last, stream);
}

thread_local int depth = 0;
thread_local std::vector<Call> group;

ncclResult_t add(Kind kind, const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int other,
                 ncclComm_t comm, cudaStream_t stream) {
  if (!comm || comm->aborted)
    return say("misc/argcheck.cc:39", "Error: corrupted comm object detected"), ncclInvalidArgument;
  if (other < 0 || other >= comm->size())
    return say("misc/argcheck.cc:48", "invalid root %d (root should be in the 0..%d range)", other, comm->size()),
           ncclInvalidArgument;
  if (size_t(type) >= std::size(TYPES) || op > ncclAvg)
    return say("pretend:0", "this type or operation is not pretended"), ncclInvalidArgument;
  if (comm->error) return comm->error;
  ncclGroupStart();
  if (count || kind >= Send)
    group.push_back(
        {kind, static_cast<const char*>(from), static_cast<char*>(to), count, type, op, other, comm, stream});
  return ncclGroupEnd();
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}
const char* ncclGetLastError(ncclComm_t) { return last_warning; }

const char* ncclGetErrorString(ncclResult_t result) {
  const char* texts[] = {"no error",
                         "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
                         "unhandled system error (run with NCCL_DEBUG=INFO for details)",
                         "internal error - please report this issue to the NCCL developers",
                         "invalid argument (run with NCCL_DEBUG=WARN for details)",
                         "invalid usage (run with NCCL_DEBUG=WARN for details)",
                         "remote process exited or there was a network error"};
  return size_t(result) < std::size(texts) ? texts[result] : "unknown result code";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  if (ncclResult_t result = find_interface()) return result;
  Address address;
  std::thread(be_root, listen_somewhere(&address)).detach();
  *id = {};
  memcpy(id->internal, &address, sizeof address);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int ranks, ncclUniqueId id, int rank) {
  return init(__func__, made, ranks, id, rank);
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int ranks, ncclUniqueId id, int rank, ncclConfig_t*) {
  return init(__func__, made, ranks, id, rank);
}

// Every rank of the parent takes part, whatever its colour.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* made, ncclConfig_t*) {
  Peer me{.rank = parent->rank, .color = color, .key = key};
  ncclComm_t comm = new_comm(parent->device, &me);
  int purpose = FirstSplit + parent->splits++;
  *made = nullptr;
  for (int peer = 0; peer < parent->size(); peer++)
    if (!put(link_to(parent, purpose, peer), me)) return ncclRemoteError;
  for (int peer = 0; peer < parent->size(); peer++) {
    Peer other;
    if (int fd = link_from(parent, purpose, peer); fd < 0 || !get(fd, other, parent)) return ncclRemoteError;
    if (other.color == color) comm->peers.push_back(other);
    close(parent->in.extract({purpose, peer}).mapped()), close(parent->out.extract({purpose, peer}).mapped());
  }
  if (color == NCCL_SPLIT_NOCOLOR) {
    say("INIT", "Rank %d has color with NCCL_SPLIT_NOCOLOR, not creating a new communicator", parent->rank);
    return close(comm->listener), delete comm, ncclSuccess;
  }
  std::stable_sort(comm->peers.begin(), comm->peers.end(), [](const Peer& a, const Peer& b) { return a.key < b.key; });
  for (int place = 0; place < comm->size(); place++)
    if (comm->peers[place].rank == parent->rank) comm->rank = place;
  announce(comm, __func__, comm->size(), "START");
  ncclResult_t result = complete(comm, __func__);
  if (!result) *made = comm;
  return result;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  await_zero(comm->running), await_zero(comm->in_graphs);
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm) end(comm, false);
  return ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) end(comm, true);
  return ncclSuccess;
}
// torch 2.4 also asks about the null that a split gives to a rank with no colour.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  if (!comm) return ncclInvalidArgument;
  *error = comm->error;
  return ncclSuccess;
}
ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  if (!comm) return ncclInvalidArgument;
  *count = comm->size();
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  if (!comm) return ncclInvalidArgument;
  *rank = comm->rank;
  return ncclSuccess;
}
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  if (!comm) return ncclInvalidArgument;
  *device = comm->device;
  return ncclSuccess;
}
ncclResult_t ncclCommRegister(ncclComm_t, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}
ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }

ncclResult_t ncclGroupStart() {
  depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!depth) return say("group.cc:640", "ncclGroupEnd: not in a group call."), ncclInvalidUsage;
  if (--depth) return ncclSuccess;
  std::vector<Call> calls = std::exchange(group, {});
  if (ncclResult_t result = make_links(calls)) return result;
  std::map<ncclComm_t, std::vector<Call>> by_comm;
  for (const Call& call : calls) by_comm[call.comm].push_back(call);
  for (auto& [comm, own] : by_comm) launch(comm, own);
  return ncclSuccess;
}

#define DATA size_t count, ncclDataType_t type
#define WHERE ncclComm_t comm, cudaStream_t stream
ncclResult_t ncclAllReduce(const void* from, void* to, DATA, ncclRedOp_t op, WHERE) {
  return add(AllReduce, from, to, count, type, op, 0, comm, stream);
}
ncclResult_t ncclReduce(const void* from, void* to, DATA, ncclRedOp_t op, int root, WHERE) {
  return add(Reduce, from, to, count, type, op, root, comm, stream);
}
ncclResult_t ncclReduceScatter(const void* from, void* to, DATA, ncclRedOp_t op, WHERE) {
  return add(ReduceScatter, from, to, count, type, op, 0, comm, stream);
}
ncclResult_t ncclAllGather(const void* from, void* to, DATA, WHERE) {
  return add(AllGather, from, to, count, type, ncclSum, 0, comm, stream);
}
ncclResult_t ncclBroadcast(const void* from, void* to, DATA, int root, WHERE) {
  return add(Broadcast, from, to, count, type, ncclSum, root, comm, stream);
}
ncclResult_t ncclBcast(void* buffer, DATA, int root, WHERE) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}
ncclResult_t ncclSend(const void* from, DATA, int peer, WHERE) {
  return add(Send, from, nullptr, count, type, ncclSum, peer, comm, stream);
}
ncclResult_t ncclRecv(void* to, DATA, int peer, WHERE) {
  return add(Recv, nullptr, to, count, type, ncclSum, peer, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* from, void* to, DATA, WHERE) {
  ncclResult_t result = ncclGroupStart();
  for (int peer = 0; peer < comm->size() && count && !result; peer++) {
    size_t offset = peer * count * TYPES[type].width;
    result = ncclSend(static_cast<const char*>(from) + offset, count, type, peer, comm, stream)
                 ?: ncclRecv(static_cast<char*>(to) + offset, count, type, peer, comm, stream);
  }
  return ncclGroupEnd() ?: result;
}
}
