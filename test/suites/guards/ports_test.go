package guards

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/suites/guards/routes"
)

// account returns the token of a new service account with these rights.
func (f *fixture) account(name string, rules ...rbacv1.PolicyRule) string {
	f.Helper()
	accounts, rbac, global := f.Client.CoreV1().ServiceAccounts(f.NS), f.Client.RbacV1(), metav1.ObjectMeta{Name: f.NS + "-" + name}
	_, err := accounts.Create(f.Ctx, &v1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	f.Must(err)
	_, err = rbac.ClusterRoles().Create(f.Ctx, &rbacv1.ClusterRole{ObjectMeta: global, Rules: rules}, metav1.CreateOptions{})
	f.Must(err)
	_, err = rbac.ClusterRoleBindings().Create(f.Ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: global, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: global.Name},
		Subjects: []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: f.NS, Name: name}},
	}, metav1.CreateOptions{})
	f.Must(err)
	f.Cleanup(func() {
		f.Must(errors.Join(rbac.ClusterRoleBindings().Delete(f.Ctx, global.Name, metav1.DeleteOptions{}), rbac.ClusterRoles().Delete(f.Ctx, global.Name, metav1.DeleteOptions{})))
	})
	var reply *authenticationv1.TokenRequest
	f.Eventually("a token", func() error {
		reply, err = accounts.CreateToken(f.Ctx, name, &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
		return err
	})
	return reply.Status.Token
}

func TestEachRouteOfEachPortAnswersOnlyWhomItShould(t *testing.T) {
	f := serial(t)
	stranger, holders := f.account("stranger"), map[string]string{}
	for _, r := range routes.All() {
		if right := r.Verb + "-" + r.Subresource; holders[right] == "" {
			holders[right] = f.account(right, rbacv1.PolicyRule{
				APIGroups: []string{""}, Verbs: []string{r.Verb}, Resources: []string{"nodes/" + r.Subresource}, ResourceNames: []string{node.Name},
			})
		}
	}
	_, err := f.Client.CoreV1().Services(f.NS).Create(f.Ctx, &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: "web"}, Spec: v1.ServiceSpec{Ports: []v1.ServicePort{{Port: 80}}},
	}, metav1.CreateOptions{})
	f.Must(err)
	f.StopAgent(node, syscall.SIGTERM)
	const pages = "featureGates: {ComponentFlagz: true, ComponentStatusz: true}\n"
	f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, Config: fmt.Sprint(pages, "readOnlyPort: ", routes.ReadOnly), ProxyConfig: pages + "enableProfiling: true"}))
	pod := f.Start(labtest.NewPod("web", node, labtest.Shell("app", labtest.Idle)))
	fill := strings.NewReplacer("{namespace}", f.NS, "{pod}", pod.Name, "{name}", pod.Name, "{uid}", string(pod.UID), "{container}", "app", "{$}", "")

	for _, port := range []int{routes.API, routes.Health, routes.ReadOnly, routes.ProxyHealth, routes.ProxyMetrics} {
		for _, r := range routes.All() {
			url := fmt.Sprintf("http://127.0.0.1:%d%s?%s", port, fill.Replace(r.Path), r.Query)
			if port == routes.API {
				url = "https" + strings.TrimPrefix(url, "http")
			}
			gets := func(who, token string, status int, text string) error {
				got, body, err := f.ask(r.Method, url, token)
				return labtest.Want(err == nil && got == status && strings.Contains(body, text),
					"%s %s as %s: got %d %.200q (error: %v), want %d and %q", r.Method, url, who, got, body, err, status, text)
			}
			if !slices.Contains(r.Ports, port) {
				r.Status, r.Text = http.StatusNotFound, ""
			}
			// A port that has just opened may lack its first figures.
			f.Eventually("an answer", func() error {
				return gets("a holder of the right", holders[r.Verb+"-"+r.Subresource], r.Status, r.Text)
			})
			if port == routes.API {
				err = errors.Join(gets("anonymous", "", http.StatusUnauthorized, "Unauthorized"), gets("a stranger", stranger, http.StatusForbidden, "Forbidden"))
			} else {
				err = errors.Join(gets("anonymous", "", r.Status, r.Text), gets("a stranger", stranger, r.Status, r.Text))
			}
			if err != nil {
				t.Error(err)
			}
		}
	}
}

func TestOnlyTwoPortsFaceTheNetworkByDefault(t *testing.T) {
	f := parallel(t)
	connect := func(from *lab.Host, ip string, port int) error {
		conn, err := from.Dial(f.Ctx, "tcp", fmt.Sprint(ip, ":", port))
		if err != nil {
			return err
		}
		return conn.Close()
	}
	f.Eventually("the ports to open", func() error {
		return errors.Join(connect(cluster.Hub, node.IP, routes.API), connect(cluster.Hub, node.IP, routes.ProxyHealth),
			connect(&node.Host, "127.0.0.1", routes.Health), connect(&node.Host, "127.0.0.1", routes.ProxyMetrics))
	})
	for _, port := range []int{routes.Health, routes.ReadOnly, routes.ProxyMetrics} {
		if err := connect(cluster.Hub, node.IP, port); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("port %d, from another host: got %v, want a refusal", port, err)
		}
	}
}
