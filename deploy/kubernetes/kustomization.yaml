# A base. docs/deployment.md lists the secrets and the claim that it needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - disruption-budget.yaml
  - servers.yaml
  - service.yaml
labels:
  - pairs:
      app.kubernetes.io/name: mixfeed
    includeSelectors: true
images:
  - name: mixfeed
    newTag: 0.1.0
# Its name holds a hash, so a change here restarts the servers one by one.
configMapGenerator:
  - name: mixfeed
    literals:
      - MIXFEED_STORE=redis://redis:6379
      - MIXFEED_CACHE_SIZE=80GiB  # under the cache volume's size
      - MIXFEED_BATCH_MEMORY=1500MiB  # a server needs about three times this
      - MIXFEED_LOG_FORMAT=json
