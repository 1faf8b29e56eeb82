{{- range $component := list "operator" "scheduler" }}
{{- $job := ternary "rota-operator" "rota-extender" (eq $component "operator") }}
{{- $labels := dict "app.kubernetes.io/component" "metrics" "rota.dev/scrape-job" $job }}
---
# Headless, with pods that are not ready, because those are the ones whose metrics matter.
apiVersion: v1
kind: Service
{{ include "rota.metadata" (list $ (printf "%s-metrics" $job) $labels) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{ include "rota.selector" $component }}
  ports:
    - {name: metrics, port: {{ ternary 9090 9091 (eq $component "operator") }}, targetPort: metrics}
{{- end }}
{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "rota.metadata" (list . "rota" $monitoring.labels) }}
spec:
  jobLabel: rota.dev/scrape-job
  selector:
    matchLabels: {{ include "rota.selector" "metrics" }}
  endpoints:
    - {port: metrics, interval: {{ $monitoring.serviceMonitor.interval }}}
{{- end }}
{{- if $monitoring.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "rota.metadata" (list . "rota" $monitoring.labels) }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "rota.metadata" (list . "rota-dashboard" $monitoring.dashboard.labels) }}
data:
  rota.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
