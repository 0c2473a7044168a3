package agent

import (
	"fmt"
	"log/slog"

	"keelson/internal/kube"
)

type credentialParts struct{}

func (a *Agent) connect() (*kube.Client, error) {
	cfg := a.cfg
	if cfg.Kubeconfig == "" {
		slog.Info("There is no kubeconfig, so only static pods will run")
		return nil, nil
	}
	rest, err := kube.LoadConfig(cfg.Kubeconfig)
	if err != nil {
		return nil, err
	}
	rest.QPS, rest.Burst, rest.ContentType = float32(*cfg.KubeAPIQPS), int(cfg.KubeAPIBurst), cfg.ContentType
	client, err := kube.New(rest)
	if err != nil {
		return nil, fmt.Errorf("kubeconfig %s: %w", cfg.Kubeconfig, err)
	}
	return client, nil
}
