# Lets each peer's pod ask for the labels of its node.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: strew-peer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: strew-node-reader
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: strew-node-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: strew-node-reader}
subjects:
  - {kind: ServiceAccount, name: strew-peer}
