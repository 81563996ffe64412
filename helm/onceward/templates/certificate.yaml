{{- with .Values.tls.certManager }}
{{- if .issuerRef }}
{{- $name := include "onceward.name" $ -}}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "onceward.metadata" (list $ "server" "") | nindent 2 }}
spec:
  secretName: {{ include "onceward.tlsSecret" $ }}
  issuerRef:
    {{- toYaml .issuerRef | nindent 4 }}
  privateKey:
    algorithm: ECDSA
    size: 256
    rotationPolicy: Always
  usages: [digital signature, server auth]
  dnsNames:
    {{- range list $name (printf "%s-headless" $name) }}
    - {{ . }}
    - {{ . }}.{{ $.Release.Namespace }}
    - {{ . }}.{{ $.Release.Namespace }}.svc
    - {{ . }}.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}
    {{- end }}
    {{- range .extraDnsNames }}
    - {{ quote . }}
    {{- end }}
{{- end }}
{{- end }}
