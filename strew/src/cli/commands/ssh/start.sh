# Finds or receives strew on a host, and starts it. It is one compound command, so that the shell has read all of it
# before it answers, and leaves what follows on standard input to others. $version and $size are set before it.
{
  for strew in strew "$HOME/.cargo/bin/strew" "$HOME/.local/bin/strew" /usr/local/bin/strew; do
    if [ "$("$strew" --version 2>/dev/null </dev/null)" = "$version" ]; then
      echo "strew-ssh: ready"
      exec "$strew" ssh-guest
    fi
  done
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
  if [ -z "$folder" ]; then
    echo "no temporary folder there may hold a program; install strew on the host" >&2
    exit 1
  fi
  echo "strew-ssh: missing $(uname -sm)"
  head -c "$size" >"$folder/strew" && [ "$(wc -c <"$folder/strew")" -eq "$size" ] || exit 1
  # Without a name, it cannot be left behind.
  exec 3<"$folder/strew"
  rm -rf "$folder"
  echo "strew-ssh: ready"
  exec /proc/self/fd/3 ssh-guest
}
