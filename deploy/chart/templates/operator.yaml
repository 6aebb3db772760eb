{{- $labels := dict "app.kubernetes.io/name" "varve-operator" "app.kubernetes.io/part-of" "varve" }}
apiVersion: apps/v1
kind: Deployment
metadata: {name: varve-operator, namespace: {{ .Release.Namespace | quote }}}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector: {matchLabels: {{ toJson $labels }}}
  template:
    metadata: {labels: {{ toJson $labels }}}
    spec:
      serviceAccountName: varve-operator
      priorityClassName: system-cluster-critical
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ toJson .Values.operator.tolerations }}
      # The operator makes that Secret.
      volumes: [{name: monitor, secret: {secretName: varve-monitor, optional: true}}]
      containers:
        - name: operator
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [varve]
          args:
            - run
            - operator
            - --identity=$(POD)
            - --namespace={{ .Release.Namespace }}
            - --certificate-days={{ .Values.certificates.days }}
            - {{ print "--image=" .Values.image | quote }}
            - {{ print "--kubelet-dir=" (clean .Values.driver.kubeletDir) | quote }}
            {{- range .Values.allowedImagePrefixes }}
            - {{ print "--image-prefix=" . | quote }}
            {{- end }}
            {{- range $sidecar, $image := .Values.driver.sidecars }}
            - {{ print "--" $sidecar "=" $image | quote }}
            {{- end }}
            {{- with .Values.certificates.clusterIssuer }}
            - {{ print "--cluster-issuer=" . | quote }}
            {{- end }}
            {{- if .Values.elastic.enabled }}
            - --elastic
            {{- end }}
            {{- if .Values.pillar.enabled }}
            - {{ print "--pillar-backends=" (toJson .Values.pillar.agent.backends) | quote }}
            {{- end }}
            {{- if .Values.operator.ipv6 }}
            - "--webhook-listen=[::]:9443"
            {{- end }}
            - {{ printf "--monitor-listen=%s:9090" (ternary "[::]" "0.0.0.0" (not (empty .Values.operator.ipv6))) | quote }}
            - --monitor-token-file=/etc/varve/monitor/monitor-token
            {{- if .Values.jsonLogs }}
            - --output=json
            {{- end }}
          env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          ports: [{name: webhook, containerPort: 9443}, {name: monitor, containerPort: 9090}]
          volumeMounts: [{name: monitor, mountPath: /etc/varve/monitor, readOnly: true}]
          readinessProbe: {tcpSocket: {port: webhook}, periodSeconds: 3}
          resources: {{ toJson .Values.operator.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata: {name: varve-operator, namespace: {{ .Release.Namespace | quote }}}
spec:
  selector: {{ toJson $labels }}
  ports: [{name: webhook, port: 443, targetPort: webhook}, {name: monitor, port: 9090, targetPort: monitor}]
---
# The operator adds the webhook once it can answer. It is made here so that it goes with the release.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: varve-operator}
