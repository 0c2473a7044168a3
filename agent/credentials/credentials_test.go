package credentials

import (
	"context"
	"crypto/x509"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"

	"keelson/agent/config"
	"keelson/internal/kube"
	"keelson/internal/reload"
)

const self = "system:node:n1"

func start(t *testing.T, cfg *config.Config, api *cluster) *Client {
	t.Helper()
	c, err := NewClient(cfg, prometheus.NewRegistry())
	must(t, err)
	c.newCSRClient = api.open
	go func() { _ = c.Run(t.Context()) }()
	synctest.Wait()
	return c
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func presented(t *testing.T, c *Client) *x509.Certificate {
	t.Helper()
	config, err := c.read(&reload.Files{})
	must(t, err)
	return leafOf(config.CertData, config.KeyData)
}

func TestANodeJoinsWhenTheAPIComesUpAndThenRenewsAsItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg, api := testConfig(t), newCluster(t)
		saveKubeconfig(t, cfg.BootstrapKubeconfig, "token: join")
		api.down = true
		c := start(t, cfg, api)
		request, err := http.NewRequest(http.MethodGet, c.Connection().Host, nil)
		must(t, err)
		if _, err := c.Connection().Transport.RoundTrip(request); err == nil || !strings.Contains(err.Error(), "TLS bootstrap") {
			t.Errorf("a request before the bootstrap: %v", err)
		}
		pass(time.Minute)
		api.set(func() { api.down = false })
		pass(maxRetryDelay)
		written, err := kube.ReadConfig(&reload.Files{}, cfg.Kubeconfig)
		must(t, err)
		link := filepath.Join(cfg.CertDir, "kubelet-client-current.pem")
		if written.CertFile != link || written.KeyFile != link || written.BearerToken != "" || written.ServerName != "api" {
			t.Errorf("the kubeconfig says %v", written)
		}
		_, err = os.Readlink(link)
		must(t, err)
		for _, path := range []string{link, cfg.Kubeconfig} {
			if info, err := os.Stat(path); err != nil || info.Mode() != 0o600 {
				t.Errorf("%s: %v, %v", path, info, err)
			}
		}
		pass(life * 6 / 10)
		api.wantCallers(t, "join")
		pass(life * 3 / 10)
		api.wantCallers(t, "join", self)
	})
}

func TestAnExpiredCertificateFallsBackToTheBootstrapCredentials(t *testing.T) {
	for _, rotate := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			cfg, api := testConfig(t), newCluster(t)
			cfg.RotateCertificates = rotate
			saveKubeconfig(t, cfg.Kubeconfig, api.embedded(t, "n1", time.Now().Add(-2*life)))
			c := start(t, cfg, api)
			api.wantCallers(t)
			saveKubeconfig(t, cfg.BootstrapKubeconfig, "token: join")
			pass(maxRetryDelay)
			api.wantCallers(t, "join")
			if expired(presented(t, c)) {
				t.Errorf("rotation %v: the expired certificate is still in use", rotate)
			}
		})
	}
}

func TestAnEmbeddedCertificateIsStoredRotatedAndCanBeReplaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg, api := testConfig(t), newCluster(t)
		saveKubeconfig(t, cfg.Kubeconfig, api.embedded(t, "n1", time.Now()))
		c := start(t, cfg, api)
		first := stored(t, cfg, "kubelet-client")
		api.wantCallers(t)
		pass(life + time.Minute)
		api.wantCallers(t, self)
		rotated := presented(t, c)
		if rotated.Equal(first) || !rotated.Equal(stored(t, cfg, "kubelet-client")) {
			t.Error("the rotated certificate is not in use")
		}
		saveKubeconfig(t, cfg.Kubeconfig, api.embedded(t, "n1", time.Now()))
		// Files have the real time, and a coarse one.
		must(t, os.Chtimes(cfg.Kubeconfig, time.Time{}, time.Now().AddDate(200, 0, 0)))
		if !presented(t, c).NotBefore.After(rotated.NotBefore) {
			t.Error("the operator's newer certificate is not in use")
		}
	})
}

func TestExpiredCertificatesDoNotPileUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg, api := testConfig(t), newCluster(t)
		saveKubeconfig(t, cfg.Kubeconfig, api.embedded(t, "n1", time.Now()))
		c := start(t, cfg, api)
		pass(5 * life)
		dated, err := filepath.Glob(filepath.Join(cfg.CertDir, "kubelet-client-2*.pem"))
		if err != nil || len(dated) != 2 || expired(presented(t, c)) {
			t.Errorf("the files are %q (%v), want the one in use and the one before", dated, err)
		}
	})
}

func TestASharedCertificateIsExchangedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg, api := testConfig(t), newCluster(t)
		saveKubeconfig(t, cfg.Kubeconfig, api.embedded(t, "any", time.Now()))
		c := start(t, cfg, api)
		pass(time.Hour)
		api.wantCallers(t, "system:node:any")
		if name := presented(t, c).Subject.CommonName; name != self {
			t.Errorf("the node is %s", name)
		}
	})
}

func TestRequestsDoNotPileUp(t *testing.T) {
	for _, test := range []struct {
		deny        bool
		least, most int
	}{{false, 1, 1}, {true, 2, 20}} {
		synctest.Test(t, func(t *testing.T) {
			cfg, api := testConfig(t), newCluster(t)
			saveKubeconfig(t, cfg.BootstrapKubeconfig, "token: join")
			api.deny, api.pending = test.deny, !test.deny
			start(t, cfg, api)
			pass(time.Hour)
			api.set(func() {
				if n := len(api.items); n < test.least || n > test.most {
					t.Errorf("denied %v: %d requests in an hour", test.deny, n)
				}
			})
		})
	}
}

func TestWithNeitherKubeconfigBothAreNamed(t *testing.T) {
	_, err := NewClient(testConfig(t), prometheus.NewRegistry())
	if err == nil || !strings.Contains(err.Error(), "kubelet.conf") || !strings.Contains(err.Error(), "bootstrap.conf") {
		t.Errorf("got %v", err)
	}
}

func TestWhatTheSignerHasJustIssuedIsNotAskedForAgainAtOnce(t *testing.T) {
	now, want := time.Now(), certNames{node: "n1"}
	leaf := &x509.Certificate{Raw: []byte{1}, NotBefore: now.Add(-5 * time.Minute), NotAfter: now.Add(20 * time.Second)}
	if due := renewAt(leaf, want, issuedCert{leaf, want, now}); due.Sub(now) != 10*time.Second {
		t.Errorf("due in %s, want 10s", due.Sub(now))
	}
	if due := renewAt(leaf, want, issuedCert{}); !due.IsZero() {
		t.Errorf("a certificate with another's name is due at %s", due)
	}
}

type addresses chan []v1.NodeAddress

func (a addresses) Await(ctx context.Context, test func(*v1.Node) bool) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case next := <-a:
			if test(&v1.Node{Status: v1.NodeStatus{Addresses: next}}) {
				return nil
			}
		}
	}
}

func TestTheServingCertificateFollowsTheNodesAddresses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg, api, node := testConfig(t), newCluster(t), make(addresses)
		go func() { _ = NewServing(cfg, api, node, prometheus.NewRegistry()).Run(t.Context()) }()
		served := ServingPair(cfg)
		show := func(requests int, all ...v1.NodeAddress) {
			t.Helper()
			node <- all
			pass(time.Minute)
			api.wantCallers(t, make([]string, requests)...)
			pair, err := served.Get()
			if requests == 0 && err != nil {
				return
			}
			must(t, err)
			for _, address := range all {
				must(t, pair.Leaf.VerifyHostname(address.Address))
			}
		}
		name := v1.NodeAddress{Type: v1.NodeHostName, Address: "n1"}
		four, six := v1.NodeAddress{Type: v1.NodeInternalIP, Address: "10.0.0.1"}, v1.NodeAddress{Type: v1.NodeExternalIP, Address: "fd00::1"}
		show(0, name)
		show(1, name, four)
		show(2, name, four, six)
		show(2, six, name)
		pass(life)
		show(3, six, name)
	})
}

func TestABrokenKubeconfigDrawsNoFloodOfRequests(t *testing.T) {
	const most = 20 // an hour of pauses that double from 8 seconds up to 5 minutes
	count := func(api *cluster) (n int) {
		api.set(func() { n = len(api.items) })
		return n
	}
	t.Run("gone when a renewal is due", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			cfg, api := testConfig(t), newCluster(t)
			user := api.embedded(t, "n1", time.Now())
			saveKubeconfig(t, cfg.Kubeconfig, user)
			c := start(t, cfg, api)
			must(t, os.Remove(cfg.Kubeconfig))
			pass(life - time.Minute)
			asked := count(api)
			if asked == 0 || asked > most {
				t.Fatalf("%d requests were made", asked)
			}
			saveKubeconfig(t, cfg.Kubeconfig, user)
			pass(2 * maxNewCSRDelay)
			if count(api) != asked || expired(presented(t, c)) {
				t.Errorf("after the repair, %d more requests were made, or the certificate has expired", count(api)-asked)
			}
		})
	})
	t.Run("impossible to write", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			cfg, api := testConfig(t), newCluster(t)
			must(t, os.Mkdir(cfg.Kubeconfig, 0o700))
			saveKubeconfig(t, cfg.BootstrapKubeconfig, "token: join")
			start(t, cfg, api)
			pass(time.Hour)
			if asked := count(api); asked == 0 || asked > most {
				t.Errorf("%d requests were made", asked)
			}
		})
	})
}
