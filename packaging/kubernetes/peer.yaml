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
      serviceAccountName: strew-peer
      automountServiceAccountToken: false
      tolerations:
        - {operator: Exists, effect: NoSchedule}
      initContainers:
        - name: node-settings
          image: strew
          command: [sh, /script/node-settings.sh, /etc/strew/strew.env, /account]
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: ZONE_LABEL, value: topology.kubernetes.io/zone}
            - {name: SKIPPED_LABELS, value: '^(beta|failure-domain|feature\.node)\.'}
          volumeMounts:
            - {name: script, mountPath: /script, readOnly: true}
            - {name: account, mountPath: /account, readOnly: true}
            - {name: settings, mountPath: /etc/strew}
            - {name: data, mountPath: /var/lib/strew/peer, readOnly: true}
            - {name: dests, mountPath: /srv/strew, readOnly: true}
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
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
            - {name: settings, mountPath: /etc/strew, readOnly: true}
            - {name: data, mountPath: /var/lib/strew/peer}
            - {name: dests, mountPath: /srv/strew}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
          securityContext: *restricted
      volumes:
        - name: script
          configMap: {name: strew-node-settings}
        - name: account
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 600}
              - configMap: {name: kube-root-ca.crt}
        - name: settings
          emptyDir: {}
        - name: key
          secret: {secretName: strew-peer, defaultMode: 0400}
        # The node's name is bound to a key in here, so it must outlive the pod.
        - name: data
          hostPath: {path: /var/lib/strew/peer, type: DirectoryOrCreate}
        # Some hosts can write only under /var.
        - name: dests
          hostPath: {path: /var/lib/strew/dests, type: DirectoryOrCreate}
