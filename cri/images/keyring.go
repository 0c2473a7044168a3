package images

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"path"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	configv1beta1 "k8s.io/kubelet/config/v1beta1"
)

type credential struct {
	Username string `json:"username"`
	Password string `json:"password"`
	// These are the credential's source. With neither, it is the node's.
	secret  configv1beta1.ImagePullSecret
	account configv1beta1.ImagePullServiceAccount
}

func (c credential) withoutSource() credential {
	return credential{Username: c.Username, Password: c.Password}
}

// A keyring holds credentials by repository pattern.
type keyring map[string][]credential

// add stores a credential under a Docker config's key, such as "https://index.docker.io/v1/".
func (k keyring) add(address string, c credential) {
	host, repoPath, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(address, "https://"), "http://"), "/")
	if strings.HasPrefix(repoPath, "v1/") || strings.HasPrefix(repoPath, "v2/") {
		repoPath = repoPath[len("v1/"):]
	}
	pattern := host
	if repoPath != "" {
		pattern += "/" + repoPath
	}
	k[pattern] = append(k[pattern], c)
}

// lookup returns the credentials for a repository, the most specific first.
func (k keyring) lookup(repository string) []credential {
	var found []credential
	// In reverse order a path comes before its prefixes, and a name before a wildcard.
	for _, pattern := range slices.Backward(slices.Sorted(maps.Keys(k))) {
		if matches(pattern, repository) {
			found = append(found, k[pattern]...)
		}
	}
	if len(found) == 0 && strings.HasPrefix(repository, "docker.io/") {
		return k["index.docker.io"]
	}
	return found
}

// matches compares a repository with a pattern: the host label by label, with
// wildcards; the port exactly; and the path by prefix.
func matches(pattern, repository string) bool {
	wantLabels, wantPort, wantPath := splitRepository(pattern)
	labels, port, repoPath := splitRepository(repository)
	return port == wantPort && strings.HasPrefix(repoPath, wantPath) &&
		slices.EqualFunc(wantLabels, labels, func(glob, label string) bool {
			matched, err := path.Match(glob, label)
			return glob == label || matched && err == nil
		})
}

func splitRepository(repository string) (labels []string, port, repoPath string) {
	host, repoPath, _ := strings.Cut(repository, "/")
	if name, number, err := net.SplitHostPort(host); err == nil {
		host, port = name, number
	}
	return strings.Split(host, "."), port, repoPath
}

type dockerEntry struct {
	credential
	// Auth is "username:password" in base64, and wins over the two.
	Auth  string `json:"auth"`
	Email string `json:"email"`
}

// hash returns the credentialHash of stock's pull records.
func (e dockerEntry) hash() string {
	text, _ := json.Marshal(struct { // it holds only strings
		Username string `json:"username,omitempty"`
		Password string `json:"password,omitempty"`
		Email    string `json:"email,omitempty"`
	}{e.Username, e.Password, e.Email})
	return fmt.Sprintf("%x", sha256.Sum256(text))
}

// addDockerConfig adds the credentials of a config.json, or of a legacy .dockercfg, which is the "auths"
// object alone. from is the Secret that holds it, or nil for a file on the node.
func (k keyring) addDockerConfig(data []byte, legacy bool, from *v1.Secret) (err error) {
	var config struct {
		Auths map[string]dockerEntry `json:"auths"`
	}
	if legacy {
		err = json.Unmarshal(data, &config.Auths)
	} else {
		err = json.Unmarshal(data, &config)
	}
	if err != nil {
		return err
	}
	for _, address := range slices.Sorted(maps.Keys(config.Auths)) {
		entry := config.Auths[address]
		if entry.Auth != "" {
			if entry.credential, err = decodeAuth(entry.Auth); err != nil {
				return fmt.Errorf("registry %q: %w", address, err)
			}
		}
		if from != nil {
			entry.secret = configv1beta1.ImagePullSecret{UID: string(from.UID), Namespace: from.Namespace, Name: from.Name, CredentialHash: entry.hash()}
		}
		k.add(address, entry.credential)
	}
	return nil
}

func decodeAuth(auth string) (credential, error) {
	text, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(auth), "="))
	username, password, ok := strings.Cut(string(text), ":")
	if err != nil || !ok {
		return credential{}, errors.New(`"auth" is not username:password in base64`)
	}
	return credential{Username: username, Password: password}, nil
}
