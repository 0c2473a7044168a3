package server

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"keelson/agent/config"
)

func TestEveryRouteNeedsItsOwnPermission(t *testing.T) {
	f := start(t, nil)
	for _, tc := range []struct {
		line, rights string
		code         int
		fragment     string
	}{
		{"GET /healthz", "get:healthz get:proxy", 200, "ok"},
		{"GET /healthz/ping", "get:healthz get:proxy", 200, "ok"},
		{"GET /pods", "get:pods get:proxy", 200, `"kind":"PodList"`},
		{"GET /runningpods/", "get:pods get:proxy", 200, `"uid":"u1"},"spec":{"containers":[{"name":"app"`},
		{"GET /configz", "get:configz get:proxy", 200, `{"kubeletconfig":{"kind":"KubeletConfiguration"`},
		{"GET /flagz", "get:configz", 200, "kubelet flagz"},
		{"GET /statusz", "get:statusz", 200, "Paths: /configz /debug/pprof/ /flagz /healthz /metrics"},
		{"GET /stats/summary?only_cpu_and_memory=true", "get:stats", 200, `"nodeName":"brief"`},
		{"GET /metrics/resource", "get:metrics", 200, "resource figures"},
		{"GET /metrics/cadvisor", "get:metrics", 500, "no cgroups"},
		{"GET /metrics/probes", "get:metrics", 200, "prober_probe_total"},
		{"GET /metrics/slis", "get:metrics", 200, "process_start_time_seconds"},
		{"POST /checkpoint/shop/web/app?timeout=5", "create:checkpoint", 200, "/checkpoints/checkpoint-web_shop-app-"},
		{"POST /checkpoint/shop/web/app?timeout=soon", "create:checkpoint", 400, "timeout"},
		{"POST /checkpoint/shop/web/idle", "create:checkpoint", 500, "checkpointing of shop/web/idle failed"},
		{"POST /checkpoint/shop/web/other", "create:checkpoint", 404, "container other does not exist"},
		{"GET /metrics", "get:metrics", 200, "process_resident_memory_bytes"},
		{"GET /logs/", "get:log", 200, "pods/"},
		{"GET /containerLogs/shop/web/app", "get:proxy", 200, "one\ntwo\n"},
		{"POST /run/shop/web/app?cmd=ls+-l", "create:proxy", 200, "c1[ls -l]"},
		{"POST /exec/shop/web/app", "create:proxy", 400, "Upgrade"},
		{"GET /exec/shop/web/u1/app", "create:proxy", 400, "Upgrade"},
		{"GET /%65xec/shop/web/app", "create:proxy", 400, "Upgrade"},
		{"GET /attach/shop/web/app", "create:proxy", 400, "Upgrade"},
		{"GET /portForward/shop/web", "create:proxy", 400, "Upgrade"},
		{"POST /attach/shop/web/app", "create:proxy", 400, "Upgrade"},
		{"POST /portForward/shop/web", "create:proxy", 400, "Upgrade"},
		{"GET /debug/pprof/goroutine?debug=1", "get:proxy", 200, "goroutine profile"},
		{"GET /podsx", "get:proxy", 404, ""},
	} {
		caller{}.want(t, f.secure, tc.line, 401, "Unauthorized")
		caller{token: "forged"}.want(t, f.secure, tc.line, 401, "Unauthorized")
		for user := range strings.FieldsSeq("nobody get:healthz get:pods get:configz get:statusz get:metrics get:stats create:checkpoint get:log get:proxy create:proxy") {
			if slices.Contains(strings.Fields(tc.rights), user) {
				caller{token: user}.want(t, f.secure, tc.line, tc.code, tc.fragment)
			} else {
				caller{token: user}.want(t, f.secure, tc.line, 403, "Forbidden (user="+user)
			}
		}
	}
}

func TestWithoutFineGrainedAuthzOnlyProxyGrantsPods(t *testing.T) {
	f := start(t, func(c *config.Config) { c.Gates.Given = map[string]bool{"KubeletFineGrainedAuthz": false} })
	caller{token: "get:pods"}.want(t, f.secure, "GET /pods", 403, "[proxy]")
	caller{token: "get:proxy"}.want(t, f.secure, "GET /pods", 200, "PodList")
	caller{token: "get:metrics"}.want(t, f.secure, "GET /metrics/probes", 200, "prober_probe_total")
}

func TestUncleanPathIsNotServedUnderItsFirstPartsPermission(t *testing.T) {
	f := start(t, nil)
	for _, path := range []string{"/metrics/../pods", "/metrics/%2e%2e/pods", "/metrics%2f..%2fpods"} {
		if code := (caller{token: "get:metrics"}).do(t, f.secure, "GET "+path).StatusCode; code < 300 {
			t.Errorf("%s: %d", path, code)
		}
	}
}

func TestRefusedCredentialsAreNotAnonymous(t *testing.T) {
	f := start(t, openToAll)
	stranger := issue(t, issue(t, nil, "ca"), "admin")
	caller{}.want(t, f.secure, "GET /healthz", 200, "ok")
	caller{token: "forged"}.want(t, f.secure, "GET /healthz", 401, "")
	caller{cert: stranger}.want(t, f.secure, "GET /healthz", 401, "")
	caller{cert: stranger, token: "someone"}.want(t, f.secure, "GET /healthz", 200, "ok")
}

func TestAnonymousCallerIsAuthorizedByName(t *testing.T) {
	f := start(t, func(cfg *config.Config) { cfg.Authentication.Anonymous.Enabled = new(true) })
	caller{}.want(t, f.secure, "GET /pods", 403, "Forbidden (user=system:anonymous, verb=get, resource=nodes, subresource(s)=[pods proxy])")
}

func TestReviewsAreCachedButTheirErrorsAreNot(t *testing.T) {
	f := start(t, nil)
	user := caller{token: "get:pods"}
	f.api.away.Store(true)
	user.want(t, f.secure, "GET /pods", 401, "")
	f.api.away.Store(false)
	user.want(t, f.secure, "GET /pods", 200, "")
	f.api.away.Store(true)
	user.want(t, f.secure, "GET /pods", 200, "")
	user.want(t, f.secure, "GET /metrics", 500, "Authorization error")
	if calls := f.api.calls.Load(); calls != 4 {
		t.Errorf("%d reviews, want 4", calls)
	}
}

func TestReplacedCertificatesApplyWithoutARestart(t *testing.T) {
	f := start(t, nil)
	nextCA := issue(t, nil, "next")
	old, next := caller{cert: issue(t, f.ca, "ann", "get:healthz")}, caller{cert: issue(t, nextCA, "get:healthz")}
	wantServed := func(want string) {
		t.Helper()
		if got := old.do(t, f.secure, "GET /healthz").TLS.PeerCertificates[0].Subject.CommonName; got != want {
			t.Errorf("the server is %q, want %q", got, want)
		}
	}
	old.want(t, f.secure, "GET /healthz", 200, "")
	next.want(t, f.secure, "GET /healthz", 401, "")

	for _, name := range []string{"ca.crt", "kubelet.key"} {
		must(t, os.WriteFile(filepath.Join(f.dir, name), []byte("half written"), 0o600))
	}
	old.want(t, f.secure, "GET /healthz", 200, "")
	wantServed("first")

	save(t, nextCA, filepath.Join(f.dir, "ca"))
	save(t, issue(t, nil, "second"), filepath.Join(f.dir, "kubelet"))
	old.want(t, f.secure, "GET /healthz", 401, "")
	next.want(t, f.secure, "GET /healthz", 200, "")
	wantServed("second")
}

func TestSelfSignedCertificateIsMadeOnce(t *testing.T) {
	cfg := testConfig(filepath.Join(t.TempDir(), "pki"))
	var serials []string
	for range 2 {
		settings, err := servingTLS(cfg, nil)
		must(t, err)
		pair, err := settings.GetCertificate(nil)
		must(t, err)
		must(t, pair.Leaf.VerifyHostname("n1"))
		serials = append(serials, pair.Leaf.SerialNumber.String())
	}
	info, err := os.Stat(filepath.Join(cfg.CertDir, "kubelet.key"))
	must(t, err)
	if serials[0] != serials[1] || info.Mode() != 0o600 {
		t.Errorf("serial numbers %v, key mode %v", serials, info.Mode())
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for fragment, change := range map[string]func(*config.Config){
		"tlsMinVersion": func(c *config.Config) { c.TLSMinVersion = "1.3" },
		`cipher suite "TLS_NONE"`: func(c *config.Config) {
			c.TLSCipherSuites = []string{"TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305", "TLS_NONE"}
		},
		"absent.crt":         func(c *config.Config) { c.TLSCertFile, c.TLSPrivateKeyFile = c.CertDir+"/absent.crt", "k" },
		"clientCAFile":       func(c *config.Config) { c.Authentication.X509.ClientCAFile = c.CertDir },
		"authorization.mode": func(c *config.Config) { c.Authorization.Mode = "" },
	} {
		cfg := testConfig(t.TempDir())
		change(cfg)
		if _, err := New(testOptions(cfg, &fakeNode{})); err == nil || !strings.Contains(err.Error(), fragment) {
			t.Errorf("got %v, want an error with %q", err, fragment)
		}
	}
}
