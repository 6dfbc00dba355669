# Headless, so that the tracker sees each peer's own address.
apiVersion: v1
kind: Service
metadata:
  name: strew-tracker
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: strew-tracker}
  ports:
    - {name: quic, protocol: UDP, port: 7440}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: strew-tracker
spec:
  serviceName: strew-tracker
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: strew-tracker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: strew-tracker}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: tracker
          image: strew
          args: [tracker, --key=/keys/tracker.pem, --data-dir=/var/lib/strew/tracker, --metrics-port=7450]
          ports:
            - {name: quic, protocol: UDP, containerPort: 7440}
            - {name: metrics, containerPort: 7450}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          volumeMounts:
            - {name: key, mountPath: /keys, readOnly: true}
            - {name: data, mountPath: /var/lib/strew/tracker}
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
          secret: {secretName: strew-tracker, defaultMode: 0400}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
