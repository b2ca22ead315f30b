# shellcheck shell=bash disable=SC2034
# The sandbox's paths and shared functions. The test scripts and the Makefile source this file.

SANDBOX=${STATESTORE_SANDBOX:-$HOME/.cache/statestore-sandbox}
TOOLS=$SANDBOX/tools VENV=$SANDBOX/venv STATE=$SANDBOX/cluster
# A containerd root directory that contains every image. Nodes hard-link its files instead of importing them.
SEED=$SANDBOX/seed
SCRIPT_DIRECTORY=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
REPO=$(cd "$SCRIPT_DIRECTORY/../.." && pwd)
export STATESTORE_SANDBOX=$SANDBOX PATH=$VENV/bin:$TOOLS/bin:$SANDBOX/promtool/usr/bin:$PATH:/usr/sbin:/sbin

log_message() { printf '==> %s\n' "$*" >&2; }

exit_with_error() { printf '%s\n' "$*" >&2; exit 1; }

wait_until() { # COMMAND...: retries COMMAND until it succeeds, for at least 180 s
  for _ in $(seq 900); do "$@" >/dev/null 2>&1 && return; sleep 0.2; done
  echo "timed out waiting for: $* (logs: $STATE/log)" >&2
  return 1
}

download_maven_artifact() { # DIRECTORY GROUP:ARTIFACT:VERSION[:TYPE]
  mvn --quiet --batch-mode org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy \
    "-DoutputDirectory=$1" "-Dartifact=$2" >&2
}
