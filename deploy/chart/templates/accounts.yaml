{{- range $name, $rules := tpl (.Files.Get "permissions.yaml") . | fromYaml }}
{{- include "varve.account" (merge (dict "name" $name "namespace" $.Release.Namespace) $rules) }}
{{- end }}
