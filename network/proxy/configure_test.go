package proxy

import (
	"errors"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"keelson/network/proxy/dataplanetest"
)

func TestOnlyAUsableChangeOfTheFileEndsARun(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	log, file := captureLog(t), writeFile(t, proxyConfig)
	proxy, err := New(Options{ConfigFile: file, Mode: "nftables", Connection: connection(t, kubeconfig)})
	must(t, err)
	synctest.Test(t, func(t *testing.T) {
		ended := make(chan error, 1)
		go func() { ended <- proxy.watchConfig(t.Context(), proxy.config) }()
		for _, text := range []string{proxyConfig + " # a comment", strings.Replace(proxyConfig, "10.0.0.0/14", "nonsense", 1), ""} {
			must(t, os.WriteFile(file, []byte(text), 0o600))
			if time.Sleep(time.Minute); len(ended) > 0 {
				t.Fatalf("%q ended the run: %v", text, <-ended)
			}
		}
		if lines := strings.Count(log.String(), "cannot be used"); lines != 2 {
			t.Errorf("two bad files took %d lines", lines)
		}
		must(t, os.WriteFile(file, []byte(strings.Replace(proxyConfig, "/14", "/8", 1)), 0o600))
		if change, ok := errors.AsType[configChange](<-ended); !ok || change.next.InEffect("").ClusterCIDR != "10.0.0.0/8" {
			t.Errorf("got %+v", change.next)
		}
	})
}
