#!/usr/bin/env bash
# Runs on each TPU VM: host.sh start | poll | stop SECONDS
# The job's folder holds source/, and `arguments` and `tokens` (the job's variables) as NUL-separated lists.
# gcloud repeats a command whose connection drops, so each is safe to run twice.
set -euo pipefail
cd "$(dirname "$0")/../.."

# A lock, unlike a process id, cannot be mistaken for another process after a reboot.
running() { ! flock --shared --nonblock lock true; }

supervise() {
  local arguments tokens status=0
  mapfile -d '' arguments <arguments
  mapfile -d '' tokens <tokens
  rm -f tokens ../jaxrl-job.tgz
  # Outlive a shutdown's SIGTERM for long enough to record how jaxrl ended.
  trap : TERM
  (
    echo "$BASHPID" >pid
    cd source
    export "${tokens[@]}"
    exec .venv/bin/jaxrl "${arguments[@]}" 9>&-
  ) || status=$?
  echo "jaxrl exited with $status"
  echo "$status" >status
}

start() {
  [[ ! -e log ]] || return 0
  exec 9>lock
  flock 9
  : >log
  setsid bash source/launch/host.sh supervise </dev/null >>log 2>&1 &
}

# Print the state, then the log's new lines. All hosts share gcloud's output, so each line names its worker.
poll() {
  local state=absent shown=0 lines
  if running; then
    state="running $(<digest)"
  elif [[ -s status ]]; then
    state="exited $(<status)"
  fi
  echo "<jaxrl-host $state>"
  if [[ -e log ]]; then
    [[ ! -s shown ]] || shown=$(<shown)
    lines=$(wc -l <log)
    ((lines <= shown)) || sed -un "$((shown + 1)),${lines}s/^/[${HOSTNAME##*-w-}] /p" log
    echo "$lines" >shown
  fi
}

stop() {
  running || return 0
  kill -TERM "$(<pid)" || true
  flock --shared --wait "$1" lock true && return
  kill -KILL "$(<pid)" || true
  flock --shared --wait 60 lock true
}

case ${1-} in
  start) start ;;
  supervise) supervise ;;
  poll) poll ;;
  stop) stop "$2" ;;
  *) echo "usage: host.sh start | poll | stop SECONDS" >&2 && exit 2 ;;
esac
