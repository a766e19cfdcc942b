# A patch for the ConfigMap argocd-cm, by which Argo CD tells a DisaggDeployment's health.
# The script is tested in Lua 5.1, and has not been run in Argo CD.
data:
  resource.customizations.health.serving.disagg.dev_DisaggDeployment: |
    local status = obj.status or {}
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready = conditions.Ready
    if ready == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator"}
    end

    -- A node or a queue's quota may yet come.
    local waits = {Unschedulable = true, SchedulingGated = true}
    local health = "Degraded"
    if ready.status == "True" or ready.reason == "ScaledToZero" then
      health = "Healthy"
    elseif conditions.Progressing.status == "True" or waits[ready.reason] then
      health = "Progressing"
    end
    return {status = health, message = ready.reason .. ": " .. ready.message}
