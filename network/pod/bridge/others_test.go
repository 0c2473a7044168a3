package bridge

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"keelson/network/pod/cni"
)

type unaddressedNode struct{}

func (unaddressedNode) PodCIDRs() []string { return nil }
func (unaddressedNode) IPs() []string      { return nil }

func TestOnlyANetworkThatTheRuntimeWouldUseDisplacesTheBridge(t *testing.T) {
	isolate(t)
	texts := map[string]string{
		configFile:             `{"plugins": [{"type": "bridge"}]}`,
		"00-loopback.conf":     `{"type": "loopback"}`,
		"05-other.conflist":    `{"plugins": [{"type": "loopback"}, {"type": "ptp"}]}`,
		"87-podman.conflist":   `{"plugins": [{"type": "bridge"}]}`,
		"99-loopback.conf":     `{"type": "loopback"}`,
		"99-loopback.conflist": `{"plugins": [{"type": "loopback"}]}`,
	}
	for _, c := range []struct {
		files, named string
		inUse        bool
	}{
		{"99-loopback.conf 99-loopback.conflist", "", true},
		{configFile + " 99-loopback.conf", "", true},
		{configFile + " 87-podman.conflist", "87-podman.conflist", true},
		{"00-loopback.conf", "00-loopback.conf", false},
		{"87-podman.conflist", "87-podman.conflist", false},
		{configFile + " 05-other.conflist", "05-other.conflist", false},
	} {
		var reported error
		n := New("here", unaddressedNode{}, nil, nil, func(other error) { reported = other })
		n.layout = cni.Layout{ConfDir: t.TempDir()}
		for file := range strings.FieldsSeq(c.files) {
			must(t, os.WriteFile(filepath.Join(n.layout.ConfDir, file), []byte(texts[file]), 0o644))
		}
		err := n.sync(t.Context(), true)
		n.table.conn.Close()
		if isOther(err) == c.inUse || IsInUse(reported) != c.inUse || (reported == nil) != (c.named == "") || reported != nil && !strings.Contains(reported.Error(), c.named) {
			t.Errorf("%s: got %v, and reported %v", c.files, err, reported)
		}
		if _, absent := os.Stat(filepath.Join(n.layout.ConfDir, configFile)); (absent == nil) != (c.inUse && strings.Contains(c.files, configFile)) {
			t.Errorf("%s: Keelson's file: %v", c.files, absent)
		}
	}
}
