{{- range $component := list "operator" "scheduler" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "rota.metadata" (list $ (printf "rota-%s" $component)) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "rota.selector" $component }}
{{- end }}
