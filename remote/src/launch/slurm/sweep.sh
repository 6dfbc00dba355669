# Deletes the workspace of a guest that has been killed outright; see guest/workspace.rs.
for folder in "$(dirname "$STREW_GUEST_DEST")" "$STREW_GUEST_DEST" "$(dirname "$(realpath -m "$STREW_GUEST_DEST")")"; do
  workspace=$folder/$STREW_GUEST_WORKSPACE
  [ -O "$workspace" ] && [ ! -L "$workspace" ] && [ -e "$workspace/claim-$STREW_GUEST_TOKEN/$SLURMD_NODENAME" ] || continue
  set -- "$workspace"/made-*
  [ -e "$1" ] || set --
  rm -rf "$workspace" || { chmod -R u+rwX "$workspace" && rm -rf "$workspace"; }
  for _ in "$@"; do
    rmdir "$folder" && folder=$(dirname "$folder")
  done
done
exit 0
