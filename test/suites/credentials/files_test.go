package credentials

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"strings"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/util/keyutil"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func TestTheProxyHalfOnTheNodesIdentityNamesTheRBACThatItNeeds(t *testing.T) {
	f := begin(t)
	const remedy = "deploy/node-rbac.yaml"
	f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, ProxyConfig: asTheNode}))
	f.Eventually("the remedy in the log", func() error { return labtest.Want(strings.Contains(f.log(), remedy), "it is not there") })
	f.Throughout(time.Second, func() error { return labtest.Want(strings.Count(f.log(), remedy) == 1, "the remedy is logged again") })
	f.grantProxy()
	f.awaitProxy("10.244.99.1")
}

func TestTheAPIServerAcceptsTheDaemonSet(t *testing.T) {
	f := &fixture{Fixture: labtest.Begin(t, cluster)}
	f.Must(cluster.Apply(f.Ctx, f.manifest("proxy-daemonset.yaml"), "--dry-run=server"))
}

func TestEitherAgentCarriesOnFromTheOthersCredentials(t *testing.T) {
	for _, order := range [][2]lab.Kind{{lab.Keelson, lab.Stock}, {lab.Stock, lab.Keelson}} {
		t.Run(string(order[0]+" then "+order[1]), func(t *testing.T) {
			f := begin(t)
			// The cluster's own approver and signer judge these requests.
			f.giveBootstrapToken("system:certificates.k8s.io:certificatesigningrequests:nodeclient")
			f.run(lab.Agent{Kind: order[0], Config: rotating, NoProxy: true})
			f.Eventually("a serving certificate from the cluster", func() error {
				for _, request := range f.requests() {
					if request.Spec.SignerName == certificatesv1.KubeletServingSignerName && len(request.Status.Conditions) == 0 {
						f.Must(f.approve(&request))
					}
				}
				return f.serves()
			})
			first, err := f.served()
			f.Must(err)
			f.Must(node.Stop(f.Ctx))
			f.On(node, "rm "+f.dir+"/bootstrap.conf")
			asked := len(f.requests())

			f.run(lab.Agent{Kind: order[1], Config: rotating, NoProxy: true})
			f.Settle(node)
			second, err := f.served()
			f.Must(err)
			if now := len(f.requests()); !second.Equal(first) || now != asked {
				t.Errorf("%s made %d more requests; it serves the same certificate: %v", order[1], now-asked, second.Equal(first))
			}
		})
	}
}

// pair returns a certificate and its key, good for a client and for the node's port.
func (f *fixture) pair(name string) string {
	f.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	f.Must(err)
	certPEM, err := cluster.Sign(&x509.Certificate{
		Subject: pkix.Name{CommonName: name, Organization: []string{"system:nodes"}}, IPAddresses: []net.IP{net.ParseIP(node.IP)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
	}, key.Public())
	f.Must(err)
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	f.Must(err)
	return string(certPEM) + string(keyPEM)
}

func TestReplacedFilesAreUsedWithoutARestart(t *testing.T) {
	f := begin(t)
	f.write("ca.crt", f.pair("not the authority"))
	f.write("client.pem", f.pair("system:node:another"))
	f.write("serving.pem", f.pair("first"))
	f.write("kubelet.conf", kubeconfig("certificate-authority: ca.crt", "client-certificate: client.pem, client-key: client.pem"))
	f.run(lab.Agent{Kind: lab.Keelson, NoProxy: true, Config: "tlsCertFile: " + f.dir + "/serving.pem\ntlsPrivateKeyFile: " + f.dir + "/serving.pem"})
	f.Eventually("the agent to distrust the API server", func() error {
		return labtest.Want(strings.Contains(f.log(), "unknown authority"), "the log does not say so")
	})

	f.write("client.pem", f.pair("system:node:"+node.Name))
	f.write("ca.crt", string(f.ca))
	f.Settle(node)
	for _, step := range []struct{ text, want string }{{"half written", "first"}, {f.pair("second"), "second"}} {
		f.write("serving.pem", step.text)
		leaf, err := f.served()
		f.Must(err)
		if leaf.Subject.CommonName != step.want {
			t.Errorf("the node serves %q, want %q", leaf.Subject.CommonName, step.want)
		}
	}
}
