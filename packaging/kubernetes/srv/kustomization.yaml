# Keeps the dests in /srv/strew on each node, where the manifests of 0.1.0 have them.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: strew-peer}
      spec:
        template:
          spec:
            volumes:
              - {name: dests, hostPath: {path: /srv/strew}}
