# Slurm runs this after a guest has ended. It clears away what one that was killed could not; see guest/workspace.rs.
for folder in "${STREW_GUEST_DEST%/*}" "$STREW_GUEST_DEST" "$(dirname "$(realpath -m "$STREW_GUEST_DEST")")"; do
  workspace=$folder/$STREW_GUEST_WORKSPACE
  [ -O "$workspace" ] && [ ! -L "$workspace" ] && [ -e "$workspace/claim-$STREW_GUEST_TOKEN/$SLURMD_NODENAME" ] || continue
  made=("$workspace"/made-*)
  rm -rf "$workspace" || { chmod -R u+rwX "$workspace" && rm -rf "$workspace"; }
  for mark in "${made[@]}"; do
    [ "$mark" != "$workspace/made-*" ] && rmdir "$folder" && folder=${folder%/*}
  done
done
