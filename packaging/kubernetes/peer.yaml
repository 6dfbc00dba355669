apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: strew-peer
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: strew-peer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: strew-peer}
    spec:
      # Blocks skip the overlay, and senders outside the cluster can reach the peers.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      tolerations:
        - {operator: Exists, effect: NoSchedule}
      containers:
        - name: peer
          image: strew
          args:
            - peer
            - --tracker=strew-tracker
            - --key=/keys/peer.pem
            - --data-dir=/var/lib/strew/peer
            - --dest-root=/srv/strew
            - --metrics-port=7451
            - --no-webui
          env:
            - name: STREW_PEER_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: STREW_PEER_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          ports:
            - {name: quic, protocol: UDP, containerPort: 7441}
            - {name: metrics, containerPort: 7451}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          volumeMounts:
            - {name: key, mountPath: /keys, readOnly: true}
            - {name: data, mountPath: /var/lib/strew/peer}
            - {name: dests, mountPath: /srv/strew}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: key
          secret: {secretName: strew-peer, defaultMode: 0400}
        # The node's name is bound to a key in here, so it must outlive the pod.
        - name: data
          hostPath: {path: /var/lib/strew/peer, type: DirectoryOrCreate}
        - name: dests
          hostPath: {path: /srv/strew, type: DirectoryOrCreate}
