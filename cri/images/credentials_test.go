package images

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func write(t *testing.T, dir, name, text string) {
	t.Helper()
	if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o700); err != nil {
		t.Fatal(err)
	}
}

func TestKeyringMatching(t *testing.T) {
	ring := keyring{}
	for _, address := range []string{"https://index.docker.io/v1/", "a.test", "http://a.test/v2/team", "*.test", "a.test:5000", "[fd00::1]:5000"} {
		ring.add(address, credential{Username: address})
	}
	for repository, want := range map[string]string{
		"docker.io/library/nginx": "https://index.docker.io/v1/",
		"a.test/team/app":         "http://a.test/v2/team a.test *.test",
		"b.test/app":              "*.test",
		"a.test:5000/app":         "a.test:5000",
		"[fd00::1]:5000/app":      "[fd00::1]:5000",
		"a.test.example/app":      "",
		"deep.a.test/app":         "",
		"localhost/app":           "",
	} {
		var got []string
		for _, l := range ring.lookup(repository) {
			got = append(got, l.Username)
		}
		expect(t, repository, strings.Join(got, " "), want)
	}
}

func TestSecretsAreTriedBeforeTheNodesFile(t *testing.T) {
	n := newNode(t, Options{})
	n.addSecret("wrong")
	n.stored["legacy"] = &v1.Secret{Type: v1.SecretTypeDockercfg, Data: map[string][]byte{v1.DockerConfigKey: []byte(`{"registry.test": {"auth": "dTphOmI="}}`)}}
	write(t, n.root, "config.json", "\ufeff{\"auths\": {\"registry.test\": {\"auth\": \"dTpyaWdodA\"}}}\r\n")
	expect(t, "reason", n.ensure(t.Context(), podWith("a", "wrong", "absent", "legacy"), "registry.test/private", v1.PullAlways).Reason, "")
	expect(t, "passwords", fmt.Sprint(n.passwords), "[wrong a:b right]")
	expect(t, "events", n.reasons(), "Pulling Pulled")
}

func TestMissingSecretIsReportedOnlyWhenAPullFails(t *testing.T) {
	n := newNode(t, Options{})
	n.present["here:latest"] = true
	for image, want := range map[string]string{"here": "Pulled", "registry.test/private": "FailedToRetrieveImagePullSecret Pulling Failed"} {
		_ = n.ensure(t.Context(), podWith("a", "absent"), image, v1.PullIfNotPresent)
		expect(t, "events for "+image, n.reasons(), want)
	}
}

func TestMalformedSecretIsNamed(t *testing.T) {
	n := newNode(t, Options{})
	n.addSecret("s")
	n.stored["s"].Name = "s"
	n.stored["s"].Data[v1.DockerConfigJsonKey] = []byte(`{"auths": {"r": {"auth": "!"}}}`)
	expect(t, "message", n.ensure(t.Context(), podWith("a", "s"), "public", v1.PullAlways).Message,
		`image pull secret shop/s: registry "r": "auth" is not username:password in base64`)
}

const providerConfig = `---
apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers:
- name: plugin
  apiVersion: credentialprovider.kubelet.k8s.io/v1
  matchImages: ["*.test"]
  defaultCacheDuration: 1h
  env: [{name: PASSWORD, value: right}]
`

// withProvider returns a node whose provider replies with the given fields, and
// a function that lists the requests that it has had.
func withProvider(t *testing.T, moreConfig, fields string) (*node, func() []string) {
	t.Helper()
	dir := t.TempDir()
	write(t, dir, "a.yaml", strings.ReplaceAll(providerConfig+moreConfig, "\n", "\r\n"))
	write(t, dir, "requests", "")
	write(t, dir, "plugin", `#!/bin/sh
cat >> "${0%/*}/requests"
cat <<END
{"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderResponse", `+fields+`}
END
`)
	return newNode(t, Options{ProviderConfig: dir, ProviderBinDir: dir}), func() []string {
		data, err := os.ReadFile(filepath.Join(dir, "requests"))
		if err != nil {
			t.Fatal(err)
		}
		return strings.Fields(string(data))
	}
}

const auth = `"auth": {"*.test": {"username": "u", "password": "$PASSWORD"}}, `

func TestProviderRepliesAreCachedAsTheySay(t *testing.T) {
	for fields, runs := range map[string]int{
		`"cacheKeyType": "Global"`:                        1,
		`"cacheKeyType": "Registry"`:                      2,
		`"cacheKeyType": "Image"`:                         3,
		`"cacheKeyType": "Global", "cacheDuration": "0s"`: 4,
	} {
		n, requests := withProvider(t, "", auth+fields)
		for _, image := range []string{"a.test/private:1", "a.test/private:2", "a.test/private2", "b.test/private", "unmatched"} {
			expect(t, image, n.ensure(t.Context(), podWith("a"), image, v1.PullAlways).Reason, "")
		}
		expect(t, fields, len(requests()), runs)
	}
}

func TestProviderIsAskedForEachAccount(t *testing.T) {
	const attributes = "  tokenAttributes: {serviceAccountTokenAudience: aud, requireServiceAccount: true, requiredServiceAccountAnnotationKeys: [role], cacheType: %s}\n"
	for cacheType, runs := range map[string]int{"ServiceAccount": 2, "Token": 3} {
		n, requests := withProvider(t, fmt.Sprintf(attributes, cacheType), auth+`"cacheKeyType": "Global"`)
		for i, account := range []string{"one", "one", "two", "plain", ""} {
			pod := podWith(fmt.Sprint(i))
			pod.Spec.ServiceAccountName = account
			expect(t, "pulled as "+account, n.ensure(t.Context(), pod, "a.test/private", v1.PullAlways).Reason == "", i < 3)
		}
		expect(t, "runs", len(requests()), runs)
		expect(t, "request", requests()[0], `{"kind":"CredentialProviderRequest","apiVersion":"credentialprovider.kubelet.k8s.io/v1",`+
			`"image":"a.test/private","serviceAccountToken":"aud-0","serviceAccountAnnotations":{"role":"reader"}}`)
	}

	n, _ := withProvider(t, fmt.Sprintf(attributes, "ServiceAccount"), `"auth": {"a.test": {"password": "aud-0"}}, "cacheKeyType": "Global"`)
	pod := podWith("0")
	pod.Spec.ServiceAccountName = "one"
	_ = n.ensure(t.Context(), pod, "a.test/public", v1.PullAlways)
	expect(t, "passwords when one pod's token would be cached for others", fmt.Sprintf("%q", n.passwords), `[""]`)
}

func TestBrokenProviderStopsOnlyPullsThatNeedIt(t *testing.T) {
	n, _ := withProvider(t, "", "not JSON")
	expect(t, "public", n.ensure(t.Context(), podWith("a"), "a.test/public", v1.PullAlways).Reason, "")
	expect(t, "private", n.ensure(t.Context(), podWith("a"), "a.test/private", v1.PullAlways).Message,
		"unauthorized (credential provider plugin failed; the node's log has the cause)")
}

func TestBadProviderConfigNamesFileAndCause(t *testing.T) {
	for _, test := range []struct{ old, replacement, want string }{
		{"name: plugin", "name: ../plugin", "must be a file name"},
		{"name: plugin", "name: absent", "no such file"},
		{"matchImages", "matchImage", `unknown field "matchImage"`},
		{"1h", "-1h", "defaultCacheDuration"},
		{"kind: Cred", "kind: Other", "want kind"},
		{"  env:", "  tokenAttributes: {serviceAccountTokenAudience: a, requireServiceAccount: true}\n  env:", "cacheType"},
		{"---", "# a second copy", "used twice"},
		{"---", strings.Repeat("#", maxFileSize), "limit"},
	} {
		dir := t.TempDir()
		write(t, dir, "plugin", "#!/bin/sh\n")
		write(t, dir, "a.yaml", providerConfig)
		write(t, dir, "b.yml", strings.Replace(providerConfig, test.old, test.replacement, 1))
		_, err := loadProviders(Options{ProviderConfig: dir, ProviderBinDir: dir}, nil)
		if err == nil || !strings.Contains(err.Error(), test.want) || !strings.Contains(err.Error(), "b.yml") {
			t.Errorf("got %v, want %q", err, test.want)
		}
	}
}
