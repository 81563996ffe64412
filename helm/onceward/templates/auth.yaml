{{- define "onceward.authFile" -}}
{{- range . -}}
[[token]]
name = {{ toJson .name }}
sha256 = {{ toJson .sha256 }}
namespaces = {{ toJson .namespaces }}
admin = {{ .admin | default false }}

{{ end -}}
{{- end }}

{{- if and .Values.auth.enabled (not .Values.auth.existingSecret) }}
{{- $old := (lookup "v1" "Secret" .Release.Namespace (include "onceward.authSecret" .)).data | default dict }}
{{- $entries := .Values.auth.tokens -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "onceward.metadata" (list . "server" "-auth") | nindent 2 }}
type: Opaque
data:
  {{- range $key, $admin := dict "token" false "admin-token" true }}
  {{- $token := get $old $key | b64dec | trim | default (printf "ow_%s" (randAlphaNum 48)) }}
  {{- $entry := dict "name" (printf "helm-%s" $key) "sha256" (sha256sum $token) "namespaces" (list "*") "admin" $admin }}
  {{- $entries = append $entries $entry }}
  {{ $key }}: {{ b64enc $token }}
  {{- end }}
  {{- /* The server would refuse such a file, but only at its next start. */}}
  {{- range $field := list "name" "sha256" }}
  {{- $seen := list }}
  {{- range $entries }}
  {{- $value := ternary (lower .sha256) .name (eq $field "sha256") }}
  {{- if has $value $seen }}
  {{- fail (printf "auth.tokens: the %s of %q is used twice" $field .name) }}
  {{- end }}
  {{- $seen = append $seen $value }}
  {{- end }}
  {{- end }}
  auth.toml: {{ include "onceward.authFile" $entries | b64enc }}
{{- end }}
