# Finds or receives strew on a host, and runs `strew $role` there. It is one compound command, so that the shell has read
# all of it before it answers, and leaves what follows on standard input to others.
# These are set before it: $version, $role, $known (a path where strew may be) and $may_ship.
{
  say() { echo "strew-guest: $1 ${SLURMD_NODENAME:--} $2"; }
  is_strew() { [ "$("$1" --version 2>/dev/null </dev/null)" = "$version" ]; }
  for strew in strew "$HOME/.cargo/bin/strew" "$HOME/.local/bin/strew" /usr/local/bin/strew; do
    is_strew "$strew" && say ready && exec "$strew" $role
  done
  # Another user may have put something at that path, so the open file is what is checked and run.
  if [ -f "$known" ] && [ -r "$known" ]; then
    exec 3<"$known"
    case $(stat -L -c %u /proc/self/fd/3 2>/dev/null) in
      0 | "$(id -u)") is_strew /proc/self/fd/3 && say ready && exec /proc/self/fd/3 $role ;;
    esac
  fi
  [ "$may_ship" = true ] || { say missing "$(uname -sm)" && exit 0; }

  trap 'rm -rf "$folder"' EXIT
  trap 'exit 1' HUP INT TERM PIPE
  folder=
  for parent in "${TMPDIR:-/tmp}" /var/tmp /dev/shm "$HOME"; do
    folder=$(mktemp -d "$parent/.strew-XXXXXX" 2>/dev/null) || continue
    # Some file systems run nothing.
    echo '#!/bin/sh' >"$folder/strew" && chmod 700 "$folder/strew" && "$folder/strew" 2>/dev/null </dev/null && break
    rm -rf "$folder"
    folder=
  done
  fail() { say failed "$(echo "$1" | tr '\n' ' ' | cut -c -600)" && exit 0; }
  [ -n "$folder" ] || fail "no temporary folder there may hold a program; install $version on the host"
  # Without a name, it cannot be left behind.
  exec 3<"$folder/strew" 4>"$folder/strew"
  rm -rf "$folder"
  say missing "$(uname -sm)"
  read -r size || exit 0
  said=$({ head -c "$size" | gzip -d >&4; } 2>&1) || fail "it cannot take a copy of strew: $said"
  exec 4>&-
  said=$(/proc/self/fd/3 --version 2>&1 </dev/null) || fail "this binary does not run there; use the portable one: $said"
  say ready
  exec /proc/self/fd/3 $role
}
