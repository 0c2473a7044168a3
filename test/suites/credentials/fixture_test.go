// Package credentials tests how a node joins a cluster and keeps its certificates valid.
package credentials

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/sandbox"
	"keelson/test/harness/labtest"
	"keelson/test/harness/repo"
)

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	node    *lab.Node
)

func TestMain(m *testing.M) {
	labtest.Main(m, lab.Options{Name: "credentials", Nodes: []lab.Agent{{Kind: lab.Keelson}}}, func(c *lab.Cluster) error {
		cluster, node = c, c.Nodes[0]
		return nil
	})
}

const (
	rotating = "rotateCertificates: true\nserverTLSBootstrap: true\n"
	// asTheNode leaves the proxy half without a kubeconfig of its own.
	asTheNode = "clientConnection: {}"
)

// A fixture has the node to itself, with no agent running, and a folder there for credentials.
type fixture struct {
	*labtest.Fixture
	dir string
	ca  []byte
	// logged is how long Keelson's log was when the test began.
	logged int
}

func begin(t *testing.T) *fixture {
	f := &fixture{Fixture: labtest.Begin(t, cluster)}
	f.StopAgent(node, syscall.SIGTERM)
	var err error
	f.ca, err = cluster.CA()
	f.Must(err)
	f.dir, f.logged = "/var/lib/"+f.NS, len(labtest.AgentLog(node))
	f.Must(cluster.Client.CertificatesV1().CertificateSigningRequests().DeleteCollection(f.Ctx, metav1.DeleteOptions{}, metav1.ListOptions{}))
	return f
}

func (f *fixture) log() string { return labtest.AgentLog(node)[f.logged:] }

func (f *fixture) write(name, text string) {
	f.Helper()
	f.Must(node.WriteFile(f.Ctx, f.dir+"/"+name, text, 0o600))
}

// run starts an agent on the test's own credentials, with the flags that kubeadm passes.
func (f *fixture) run(agent lab.Agent) {
	f.Helper()
	agent.Flags = []string{"--kubeconfig=" + f.dir + "/kubelet.conf", "--bootstrap-kubeconfig=" + f.dir + "/bootstrap.conf", "--cert-dir=" + f.dir + "/pki"}
	f.Must(node.Start(f.Ctx, agent))
}

func kubeconfig(authority, user string) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Config, current-context: c, contexts: [{name: c, context: {cluster: c, user: u}}],
  clusters: [{name: c, cluster: {server: %q, %s}}], users: [{name: u, user: {%s}}]}`, sandbox.APIServer, authority, user)
}

// giveBootstrapToken gives the node a bootstrap token whose holder may ask for a certificate, and has any further roles.
func (f *fixture) giveBootstrapToken(roles ...string) {
	f.Helper()
	id, secret, group := rand.String(6), rand.String(16), "system:bootstrappers:"+f.NS
	_, err := f.Client.CoreV1().Secrets(metav1.NamespaceSystem).Create(f.Ctx, &v1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: "bootstrap-token-" + id}, Type: v1.SecretTypeBootstrapToken,
		StringData: map[string]string{"token-id": id, "token-secret": secret, "usage-bootstrap-authentication": "true", "auth-extra-groups": group},
	}, metav1.CreateOptions{})
	f.Must(err)
	for _, role := range append(roles, "system:node-bootstrapper") {
		_, err := f.Client.RbacV1().ClusterRoleBindings().Create(f.Ctx, &rbacv1.ClusterRoleBinding{
			ObjectMeta: metav1.ObjectMeta{GenerateName: f.NS},
			RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: role}, Subjects: []rbacv1.Subject{{Kind: rbacv1.GroupKind, Name: group}},
		}, metav1.CreateOptions{})
		f.Must(err)
	}
	f.write("bootstrap.conf", kubeconfig("certificate-authority-data: "+base64.StdEncoding.EncodeToString(f.ca), "token: "+id+"."+secret))
}

func (f *fixture) requests() []certificatesv1.CertificateSigningRequest {
	f.Helper()
	list, err := f.Client.CertificatesV1().CertificateSigningRequests().List(f.Ctx, metav1.ListOptions{})
	f.Must(err)
	return list.Items
}

func (f *fixture) approve(request *certificatesv1.CertificateSigningRequest) error {
	request.Status.Conditions = []certificatesv1.CertificateSigningRequestCondition{{Type: certificatesv1.CertificateApproved, Status: v1.ConditionTrue}}
	_, err := f.Client.CertificatesV1().CertificateSigningRequests().UpdateApproval(f.Ctx, request.Name, request, metav1.UpdateOptions{})
	return err
}

// served makes a request on a new connection, as a client that verifies the node, and returns the node's certificate.
func (f *fixture) served() (*x509.Certificate, error) {
	admin, err := cluster.ClientCert("admin", "system:masters")
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(f.ca)
	client := cluster.Hub.HTTP(&tls.Config{RootCAs: roots, Certificates: []tls.Certificate{admin}})
	defer client.CloseIdleConnections()
	response, err := client.Get("https://" + node.IP + ":10250/pods")
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	return response.TLS.PeerCertificates[0], labtest.Want(response.StatusCode == http.StatusOK, "/pods answered %s", response.Status)
}

func (f *fixture) serves() error {
	_, err := f.served()
	return err
}

func (f *fixture) manifest(name string) string {
	f.Helper()
	text, err := repo.ReadFile("deploy/" + name)
	f.Must(err)
	return string(text)
}

// grantProxy applies the shipped RBAC until the test ends.
func (f *fixture) grantProxy() {
	f.Helper()
	text := f.manifest("node-rbac.yaml")
	f.Must(cluster.Apply(f.Ctx, text))
	f.Cleanup(func() {
		_, err := cluster.Hub.RunWithInput(f.Ctx, text, "kubectl", "delete", "-f", "-")
		f.Must(err)
	})
}

// awaitProxy makes a Service, and waits until the node has a rule for its endpoint.
func (f *fixture) awaitProxy(endpoint string) {
	f.Helper()
	f.Must(cluster.Apply(f.Ctx, `---
{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {ports: [{name: http, port: 80}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: web, labels: {kubernetes.io/service-name: web}},
  addressType: IPv4, ports: [{name: http, port: 80}], endpoints: [{addresses: ["`+endpoint+`"]}]}`, "--namespace", f.NS))
	f.Eventually("a rule for the endpoint "+endpoint, func() error {
		rules := f.On(node, "iptables-save -t nat")
		return labtest.Want(strings.Contains(rules, endpoint), "the rules are:\n%s", rules)
	})
}
