# A pod that starts once `strew send SOURCE --to all --dest models/llama` has reached its node.
apiVersion: v1
kind: Pod
metadata:
  name: strew-example
spec:
  restartPolicy: Never
  initContainers:
    - name: wait
      image: busybox:1.37
      # A dest appears in one step, when all of it has been verified.
      command: [sh, -c, 'until [ -e "$DEST" ]; do echo "waiting for $DEST"; sleep 2; done']
      env: &dest
        - {name: DEST, value: /srv/strew/models/llama}
      volumeMounts: &mounts
        # All of the dest root is mounted, since a directory's dest is a symlink into .strew at its top.
        - {name: dests, mountPath: /srv/strew, readOnly: true}
  containers:
    - name: program
      image: busybox:1.37
      command: [sh, -c, 'ls -lL "$DEST"']
      env: *dest
      volumeMounts: *mounts
  volumes:
    - name: dests
      hostPath: {path: /var/lib/strew/dests, type: DirectoryOrCreate}
