package volumes

import (
	"context"
	"fmt"
	"strings"
	"testing"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func anchors(names ...string) (text string) {
	for _, name := range names {
		text += "-----BEGIN CERTIFICATE-----\n" + name + "\n-----END CERTIFICATE-----\n"
	}
	return text
}

func trustBundle(name, signer, stage string, roots ...string) *certificatesv1.ClusterTrustBundle {
	return &certificatesv1.ClusterTrustBundle{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"stage": stage}},
		Spec:       certificatesv1.ClusterTrustBundleSpec{SignerName: signer, TrustBundle: anchors(roots...)},
	}
}

// TrustBundles returns a bundle for each key of the fixture's config, with the value as its one certificate.
func (f *fixture) TrustBundles(context.Context, *v1.Pod) (all []*certificatesv1.ClusterTrustBundle, err error) {
	for name, root := range f.config {
		all = append(all, trustBundle(name, "", "", root))
	}
	return all, f.outage
}

func podProjecting(sources ...v1.VolumeProjection) *v1.Pod {
	return podWith("a", v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: sources}})
}

func TestTrustBundlesAreSelectedAndMerged(t *testing.T) {
	all := []*certificatesv1.ClusterTrustBundle{
		trustBundle("public", "", "live", "P"),
		trustBundle("a.test:ca:new", "a.test/ca", "live", "B", "C"),
		trustBundle("a.test:ca:old", "a.test/ca", "live", "A", "B"),
		trustBundle("a.test:ca:next", "a.test/ca", "canary", "D"),
		trustBundle("b.test:ca:new", "b.test/ca", "live", "X"),
	}
	stage := func(value string) *metav1.LabelSelector {
		return &metav1.LabelSelector{MatchLabels: map[string]string{"stage": value}}
	}
	type source = v1.ClusterTrustBundleProjection
	signer, invalid := new("a.test/ca"), &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: "stage", Operator: "Near"}}}
	for name, c := range map[string]struct {
		source        source
		want, failure string
	}{
		"by name":            {source: source{Name: new("a.test:ca:old")}, want: anchors("A", "B")},
		"by label":           {source: source{SignerName: signer, LabelSelector: stage("live")}, want: anchors("A", "B", "C")},
		"empty selector":     {source: source{SignerName: signer, LabelSelector: &metav1.LabelSelector{}}, want: anchors("A", "B", "C", "D")},
		"optional name":      {source: source{Name: new("gone"), Optional: new(true)}},
		"optional signer":    {source: source{SignerName: signer, Optional: new(true)}},
		"missing name":       {source: source{Name: new("gone")}, failure: `"gone" not found`},
		"no selector":        {source: source{SignerName: signer}, failure: "there is no labelSelector"},
		"no match":           {source: source{SignerName: signer, LabelSelector: stage("dead")}, failure: `"a.test/ca" matches the labelSelector {stage=dead}`},
		"a selector's error": {source: source{SignerName: signer, LabelSelector: invalid, Optional: new(true)}, failure: "Near"},
	} {
		got, err := trustAnchors(&c.source, all)
		if got != c.want || (err == nil) != (c.failure == "") || !strings.Contains(fmt.Sprint(err), c.failure) {
			t.Errorf("%s: got %q, %v; want %q, %q", name, got, err, c.want, c.failure)
		}
	}
}

func TestATrustBundleFollowsChangesAndOutlivesItsObject(t *testing.T) {
	f := newFixture(t)
	pod := podProjecting(v1.VolumeProjection{ClusterTrustBundle: &v1.ClusterTrustBundleProjection{Name: new("key"), Path: "ca.pem"}})
	path := f.start(pod) + "/ca.pem"
	wantText(t, path, anchors("one"))
	f.config["key"] = "two"
	f.start(pod)
	f.config = nil
	f.start(pod)
	f.restart()
	f.start(pod)
	wantText(t, path, anchors("two"))
	f.remove("a")

	f.wantFailure(pod, `ClusterTrustBundle "key" not found`)
	f.options.Gates.Given = map[string]bool{"ClusterTrustBundleProjection": false}
	f.wantFailure(pod, "ClusterTrustBundleProjection is off")
}
