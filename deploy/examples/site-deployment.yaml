# On a hub. Review status.draft once it is Drafted, and then set spec.approved.
apiVersion: storage.simplyblock.io/v1alpha2
kind: StorageSiteDeployment
metadata:
  name: away
spec:
  cluster: away
  siteNamespace: varve
  sizing:
    name: edge
    vcpuCount: 2
