package credentials

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// life is far shorter than the cluster's signer allows. Backdated as that signer
// does it, a certificate is renewed when half of this is left.
const life = 30 * time.Second

// signShortLived acts as approver and signer until the test ends.
func (f *fixture) signShortLived() {
	ctx, cancel := context.WithCancel(f.Ctx)
	var group sync.WaitGroup
	f.Cleanup(func() { cancel(); group.Wait() })
	group.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(labtest.Poll) {
			if err := f.signPending(); err != nil {
				f.Errorf("sign a request: %v", err)
				return
			}
		}
	})
}

func (f *fixture) signPending() error {
	api := f.Client.CertificatesV1().CertificateSigningRequests()
	list, err := api.List(f.Ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, request := range list.Items {
		if len(request.Status.Certificate) > 0 {
			continue
		}
		block, _ := pem.Decode(request.Spec.Request) // the API server has checked it
		asked, err := x509.ParseCertificateRequest(block.Bytes)
		if err != nil {
			return err
		}
		if request.Status.Certificate, err = cluster.Sign(&x509.Certificate{
			Subject: asked.Subject, DNSNames: asked.DNSNames, IPAddresses: asked.IPAddresses,
			NotBefore: time.Now().Add(-5 * time.Minute), NotAfter: time.Now().Add(life),
		}, asked.PublicKey); err != nil {
			return err
		}
		// Signed first, or the cluster's own signer would race for it.
		signed, err := api.UpdateStatus(f.Ctx, &request, metav1.UpdateOptions{})
		if err == nil {
			err = f.approve(signed)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// refusals returns the API server's count of credentials that it did not accept.
func (f *fixture) refusals() string {
	f.Helper()
	text, err := f.Client.RESTClient().Get().AbsPath("/metrics").DoRaw(f.Ctx)
	f.Must(err)
	if !strings.Contains(string(text), `authentication_attempts{result="success"}`) {
		f.Fatal("the API server does not count authentication_attempts")
	}
	return strings.Join(regexp.MustCompile(`(?m)^authentication_attempts\{result="(error|failure)"\}.*$`).FindAllString(string(text), -1), ", ")
}

func TestANodeJoinsWithATokenAndRotatesWithNoFailedRequest(t *testing.T) {
	f := begin(t)
	f.Must(f.Client.CoreV1().Nodes().Delete(f.Ctx, node.Name, metav1.DeleteOptions{}))
	f.giveBootstrapToken()
	f.grantProxy()
	f.write("manifests/early.yaml", fmt.Sprintf("---\n{apiVersion: v1, kind: Pod, metadata: {name: early, namespace: %s}, "+
		"spec: {hostNetwork: true, containers: [{name: app, image: %q}]}}", f.NS, lab.Pause))
	f.run(lab.Agent{Kind: lab.Keelson, Config: rotating + "staticPodPath: " + f.dir + "/manifests", ProxyConfig: asTheNode})
	f.Eventually("a static pod to run while the request is pending", func() error {
		_, containers := f.InRuntime(node, &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "early-" + node.Name}})
		return labtest.Want(len(containers) == 1 && containers[0].GetState() == rt.ContainerState_CONTAINER_RUNNING, "it has %v", containers)
	})
	health, err := node.HTTP(nil).Get("http://127.0.0.1:10248/healthz")
	f.Must(err)
	f.Must(errors.Join(health.Body.Close(), labtest.Want(health.StatusCode == 200, "/healthz answered %s", health.Status)))

	f.signShortLived()
	f.Must(node.WaitReady(f.Ctx))
	f.Eventually("a serving certificate", f.serves)
	f.On(node, "rm "+f.dir+"/bootstrap.conf") // as kubeadm does
	scrape := func() []byte {
		metrics, err := f.Client.CoreV1().RESTClient().Get().AbsPath("/api/v1/nodes", node.Name, "proxy/metrics").DoRaw(f.Ctx)
		f.Must(err)
		return metrics
	}
	renewErrors := regexp.MustCompile(`(?m)^\w+_renew_errors .*$`)
	refused, joined, logged, failed := f.refusals(), time.Now(), len(f.log()), renewErrors.FindAllString(string(scrape()), -1)

	served := map[string]bool{}
	issued := func(signer string) (n int) {
		for _, request := range f.requests() {
			if request.Spec.SignerName == signer && len(request.Status.Certificate) > 0 {
				n++
			}
		}
		return n
	}
	for i, over := 0, false; !over; i++ {
		// The last round begins when both have rotated twice, and the first two have expired.
		over = len(served) >= 3 && issued(certificatesv1.KubeAPIServerClientKubeletSignerName) >= 3 && time.Since(joined) > life
		if time.Since(joined) > f.WaitTimeout {
			t.Fatalf("too few rotations: %d serving certificates seen, %d requests made", len(served), len(f.requests()))
		}
		pod := f.Start(labtest.NewPod(fmt.Sprint("p", i), node, labtest.Shell("app", labtest.Idle)))
		f.Throughout(3*time.Second, func() error {
			f.Logs(pod.Name, v1.PodLogOptions{})
			leaf, err := f.served()
			if err == nil {
				served[leaf.SerialNumber.String()] = true
			}
			return err
		})
		f.Delete(pod.Name, 1)
	}
	f.awaitProxy("10.244.99.2")
	if now := f.refusals(); now != refused {
		t.Errorf("the API server's refusals went from %q to %q", refused, now)
	}
	failure := regexp.MustCompile(`(?m)^.*(Unauthorized|keeps failing|x509|tls: |connection (lost|force closed)|use of closed network).*$`)
	if lines := failure.FindAllString(f.log()[logged:], -1); len(lines) > 0 {
		t.Errorf("requests failed:\n%s", strings.Join(lines, "\n"))
	}
	metrics := scrape()
	if now := renewErrors.FindAllString(string(metrics), -1); len(now) != 2 || !slices.Equal(now, failed) {
		t.Errorf("failed renewals went from %q to %q", failed, now)
	}
	for _, line := range []string{`client_ttl_seconds \d\d?`, `server_ttl_seconds \d\d?`, `client_expiration_renew_errors \d+`, `server_rotation_seconds_count [1-9]\d*`} {
		if !regexp.MustCompile(`(?m)^kubelet_certificate_manager_` + line + `$`).Match(metrics) {
			t.Errorf("/metrics has no line like kubelet_certificate_manager_%s", line)
		}
	}
}
