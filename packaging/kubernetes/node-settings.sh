# Writes the zone and the labels of the node $NODE as settings for its peer, to the file $1.
# $2 is the folder with the token of a service account that may get nodes.
set -eu
# Pods that mount the old path would go on reading old versions, while sends report success.
if [ -e /var/lib/strew/peer/peer.secret ] && [ ! -d /srv/strew/.strew ]; then
  echo "error: this node's peer has delivered to another folder so far. To keep /srv/strew, add the component srv." \
    "To start afresh, run this on the node: mkdir /var/lib/strew/dests/.strew" >&2
  exit 1
fi
case $KUBERNETES_SERVICE_HOST in
  *:*) server=[$KUBERNETES_SERVICE_HOST] ;;
  *) server=$KUBERNETES_SERVICE_HOST ;;
esac
# The pod shares the node's network, and a token in the arguments would show in the node's list of processes.
node=$(echo "Authorization: Bearer $(cat "$2/token")" |
  curl --silent --show-error --fail --max-time 30 --cacert "$2/ca.crt" --header @- \
    "https://$server:$KUBERNETES_SERVICE_PORT/api/v1/nodes/$NODE")

# A peer takes 64 labels, so the site's own, which have no prefix, go first. One without a value becomes "true".
printf '%s' "$node" | jq --raw-output --arg skipped "$SKIPPED_LABELS" '
  (.metadata.labels // {}) as $all
  | ($all | to_entries | map(select(.key | test($skipped) | not)) | sort_by(.key | contains("/"))) as $labels
  | "STREW_ZONE=\($all[env.ZONE_LABEL] // "")",
    "STREW_PEER_LABEL=\($labels[:64] | map("\(.key)=\(if .value == "" then "true" else .value end)") | join(","))",
    ($labels[64:] | select(length > 0) | "# warning: left out \(map(.key) | join(" ")); see SKIPPED_LABELS")
' >"$1"
cat "$1"
