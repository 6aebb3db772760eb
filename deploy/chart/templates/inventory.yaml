{{- if .Values.elastic.enabled }}
{{- $labels := dict "app.kubernetes.io/component" "inventory" "app.kubernetes.io/part-of" "varve" }}
{{- $kubelet := clean .Values.driver.kubeletDir }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: varve-inventory, namespace: {{ .Release.Namespace | quote }}}
spec:
  selector: {matchLabels: {{ toJson $labels }}}
  template:
    metadata: {labels: {{ toJson $labels }}}
    spec:
      serviceAccountName: varve-inventory
      tolerations: [{operator: Exists}]
      volumes:
        - {name: dev, hostPath: {path: /dev}}
        - {name: kubelet, hostPath: {path: {{ $kubelet | quote }}}}
      containers:
        - name: inventory
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [varve]
          args: [run, inventory, --name=$(WORKER){{ if .Values.jsonLogs }}, --output=json{{ end }}]
          env: [{name: WORKER, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          resources: {requests: {cpu: 1m, memory: 32Mi}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: dev, mountPath: /dev}
            # Only there can it see that a blank disk is a pod's raw volume.
            - {name: kubelet, mountPath: {{ $kubelet | quote }}, readOnly: true, mountPropagation: HostToContainer}
{{- end }}
