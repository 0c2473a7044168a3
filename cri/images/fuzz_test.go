package images

import (
	"encoding/base64"
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

// FuzzLoginsStayWithTheirRegistry checks that a credential is read back whole, and that no
// other host gets it unless its address has a wildcard.
func FuzzLoginsStayWithTheirRegistry(f *testing.F) {
	f.Add("https://registry.test/v2/", "registry.test/shop/web", "pass:word")
	f.Add("registry.test", "registry.test.example/web", "")
	f.Add("registry.test:5000/shop", "registry.test/shop", "x")
	f.Add("https://index.docker.io/v1/", "docker.io/library/busybox", "x")
	f.Fuzz(func(t *testing.T, address, image, password string) {
		if !utf8.ValidString(address) {
			return
		}
		file, err := json.Marshal(map[string]dockerEntry{address: {Auth: base64.StdEncoding.EncodeToString([]byte("user:" + password))}})
		if err != nil {
			t.Fatal(err)
		}
		k := keyring{}
		if err := k.addDockerConfig(file, true, nil); err != nil {
			t.Fatal(err)
		}
		found := k.lookup(image)
		if len(found) == 0 {
			return
		}
		if !slices.Equal(found, []credential{{Username: "user", Password: password}}) {
			t.Fatalf("got %q", found)
		}
		hostOf := func(text string) string {
			host, _, _ := strings.Cut(text, "/")
			return strings.TrimSuffix(host, ":")
		}
		own, asked := hostOf(strings.TrimPrefix(strings.TrimPrefix(address, "https://"), "http://")), hostOf(image)
		if own != asked && !strings.ContainsAny(own+asked, `*?[\`) && (own != "index.docker.io" || asked != "docker.io") {
			t.Fatalf("the login of %q goes to %q", own, asked)
		}
	})
}

// FuzzDockerConfig checks that an error, which reaches events, never quotes a password.
func FuzzDockerConfig(f *testing.F) {
	f.Add(`{"auths":{"registry.test":{"username":"u","password":`, `}}}`)
	f.Add(`{"auths":{"registry.test":{"auth":`, `}}}`)
	f.Add(`{"auths":{"registry.test":`, `}`)
	f.Fuzz(func(t *testing.T, before, after string) {
		const secret = "hunter2hunter2"
		// Followed by a colon it is a registry's name, which errors do quote.
		if strings.Contains(before+after, secret) || strings.HasPrefix(strings.TrimSpace(after), ":") || strings.HasSuffix(before, `\`) {
			return
		}
		for _, legacy := range []bool{false, true} {
			if err := (keyring{}).addDockerConfig([]byte(before+`"`+secret+`"`+after), legacy, nil); err != nil && strings.Contains(err.Error(), secret) {
				t.Fatal(err)
			}
		}
	})
}
