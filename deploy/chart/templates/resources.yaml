{{- /* Both outlast the release, since volumes that are in use depend on them. */}}
{{- $common := dict "image" .Values.image "imagePullPolicy" .Values.imagePullPolicy }}
{{- if .Values.controlPlane.create }}
---
apiVersion: storage.simplyblock.io/v1alpha2
kind: ControlPlane
metadata:
  name: simplyblock
  namespace: {{ .Release.Namespace | quote }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  source:
    local: {{ mergeOverwrite (deepCopy $common) .Values.controlPlane.spec | toJson }}
{{- end }}
{{- if .Values.driver.create }}
---
apiVersion: storage.simplyblock.io/v1alpha2
kind: SimplyblockDriver
metadata:
  name: varve
  namespace: {{ .Release.Namespace | quote }}
  annotations: {helm.sh/resource-policy: keep}
spec: {{ mergeOverwrite (deepCopy $common) (.Values.driver.spec | default dict) | toJson }}
{{- end }}
