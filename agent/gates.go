package agent

import "keelson/probes"

func (a *Agent) probeRuntime() probes.Runtime {
	if a.cfg.IgnoreExecProbeTimeouts {
		return probes.IgnoringTimeouts{Runtime: a.runtime}
	}
	return a.runtime
}
