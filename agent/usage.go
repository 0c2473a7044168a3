package agent

import (
	"keelson/agent/server"
)

type usageParts struct{}

func (a *Agent) wireUsage() error {
	ports, err := server.New(a.cfg, a.client, a.runtime, a.pods.pool, a.pods.healthy, a.metrics)
	if err != nil {
		return err
	}
	a.parts = append(a.parts, ports.Run)
	return nil
}
