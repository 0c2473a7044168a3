package proxy

import (
	"cmp"
	"fmt"

	"k8s.io/client-go/rest"

	"keelson/internal/kube"
	"keelson/network/proxy/config"
)

func (p *Proxy) sharesConnection(cfg *config.Config) bool {
	return cfg.Kubeconfig == "" && p.options.Connection != nil
}

// connect returns a client on the kubelet half's connection, or else on the kubeconfig, --master or the pod's
// service account.
func (p *Proxy) connect(cfg *config.Config) (_ *kube.Client, err error) {
	connection := &rest.Config{}
	if p.sharesConnection(cfg) {
		connection = p.options.Connection()
	} else if cfg.Kubeconfig != "" {
		if connection, err = kube.LoadConfig(cfg.Kubeconfig); err != nil {
			return nil, fmt.Errorf("proxy half: %w", err)
		}
	} else if cfg.Master == "" {
		if connection, err = rest.InClusterConfig(); err != nil {
			return nil, fmt.Errorf("the proxy half has no kubeconfig (clientConnection.kubeconfig or --kubeconfig): %w", err)
		}
	}
	connection.Host = cmp.Or(cfg.Master, connection.Host)
	connection.ContentType, connection.QPS, connection.Burst = cfg.ContentType, cfg.QPS, cfg.Burst
	return kube.New(connection)
}
