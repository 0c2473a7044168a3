package agent

import (
	"errors"
	"fmt"
	"log/slog"

	"k8s.io/client-go/rest"

	"keelson/agent/credentials"
	"keelson/internal/kube"
)

type credentialParts struct {
	// identity is nil without a kubeconfig.
	identity *credentials.Client
}

func (a *Agent) connect() (_ *kube.Client, err error) {
	cfg := a.cfg
	switch {
	case cfg.Kubeconfig != "":
	case cfg.BootstrapKubeconfig != "":
		return nil, errors.New("--bootstrap-kubeconfig needs --kubeconfig, the path to write the node's own to")
	case cfg.ServerTLSBootstrap:
		return nil, errors.New("serverTLSBootstrap needs --kubeconfig, for an API server to ask")
	default:
		slog.Info("There is no kubeconfig, so only static pods will run")
		return nil, nil
	}
	if a.identity, err = credentials.NewClient(cfg, a.metrics); err != nil {
		return nil, err
	}
	a.parts = append(a.parts, a.identity.Run)
	connection := a.Connection()
	connection.QPS, connection.Burst, connection.ContentType = float32(*cfg.KubeAPIQPS), int(cfg.KubeAPIBurst), cfg.ContentType
	client, err := kube.New(connection)
	if err != nil {
		return nil, fmt.Errorf("kubeconfig %s: %w", cfg.Kubeconfig, err)
	}
	return client, nil
}

// Connection returns the way to the API server as this node, for the proxy half
// to share. It may be called only on a node that has a kubeconfig.
func (a *Agent) Connection() *rest.Config { return a.identity.Connection() }

func (a *Agent) wireServingCertificate() error {
	if a.cfg.ServerTLSBootstrap {
		a.parts = append(a.parts, credentials.NewServing(a.cfg, a.client, a.node, a.metrics).Run)
	}
	return nil
}
