# Ranks: 1
# Fails with: RendezvousClosedError
import subprocess
import sys

torchrun = [sys.executable, "-m", "torch.distributed.run", "--max_restarts=1", "--monitor_interval=0.1"]
rendezvous = ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:29600", "--local_addr=127.0.0.1"]
fails_once = ["--no_python", "sh", "-c", 'test "$TORCHELASTIC_RESTART_COUNT" = 1']
subprocess.run([*torchrun, *rendezvous, *fails_once], check=True)
