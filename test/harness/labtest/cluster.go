package labtest

import (
	"crypto/rand"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/version"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
)

// Kubectl runs kubectl as an administrator, in the test's namespace unless args name another.
func (f *Fixture) Kubectl(args ...string) string {
	f.Helper()
	out, err := f.Cluster.Kubectl(f.Ctx, append([]string{"--namespace=" + f.NS}, args...)...)
	f.Must(err)
	return out
}

// StalledImage returns an image of the test's own, whose pull stops in the middle of a layer and never ends.
func (f *Fixture) StalledImage() string {
	f.Helper()
	var noise strings.Builder
	for noise.Len() < 8<<20 {
		noise.WriteString(rand.Text())
	}
	name := "stalled/" + f.NS + ":1"
	_, err := f.Cluster.PushImage(name, registry.Config{Cmd: []string{"sh"}}, registry.Layer{"noise": {Text: noise.String()}})
	f.Must(err)
	return "registry.lab/" + name
}

// Minor returns the minor version of a cluster's API server, such as 37.
func Minor(t *testing.T, cluster *lab.Cluster) uint {
	t.Helper()
	server, err := cluster.Client.Discovery().ServerVersion()
	if err != nil {
		t.Fatal(err)
	}
	return version.MustParseGeneric(server.GitVersion).Minor()
}
