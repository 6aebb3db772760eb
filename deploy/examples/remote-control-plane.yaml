# For a control plane that runs on plain hosts. Install the chart with controlPlane.create=false, and give the operator
# the authority that `varve cert init ca` made:
#   kubectl -n varve create secret generic plane-authority --from-file ca/ca.crt --from-file ca/ca.key
apiVersion: storage.simplyblock.io/v1alpha2
kind: ControlPlane
metadata:
  name: simplyblock
  annotations:
    varve.io/endpoints: https://192.0.2.12:14400,https://192.0.2.13:14400
spec:
  source:
    managed:
      endpoint: https://192.0.2.11:14400
      credentialsSecretRef: {name: plane-authority}
