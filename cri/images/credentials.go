package images

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/textfile"
)

const (
	// maxFileSize bounds a configuration file and a credential provider's output.
	maxFileSize = 1 << 20
	// secretsTimeout bounds the wait for secrets that a pull needs.
	secretsTimeout = 10 * time.Second

	legacyFile = ".dockercfg"
)

// unavailable names the sources of credentials that could not be read for a pull.
type unavailable struct{ secrets, providers []string }

// credentials returns a pod's credentials for a repository in the order to try: its pull secrets, the node's
// Docker config, the credential providers. A source that is unavailable does not stop the pull, since the
// image may not need it.
func (p *Puller) credentials(ctx context.Context, pod *v1.Pod, repository string) (credentials []credential, lacking unavailable, err error) {
	own, missing, err := p.podKeyring(ctx, pod)
	if lacking.secrets = missing; err != nil {
		return nil, lacking, err
	}
	provided := keyring{}
	for _, provider := range p.providers {
		if err := provider.provide(ctx, pod, repository, provided); err != nil {
			if ctx.Err() != nil {
				return nil, lacking, ctx.Err()
			}
			slog.Error("Image credential provider failed", "provider", provider.Name, "image", repository, "pod", pod.Namespace+"/"+pod.Name, "err", err)
			lacking.providers = append(lacking.providers, provider.Name)
		}
	}
	for _, keys := range []keyring{own, nodeKeyring(p.nodeFiles), provided} {
		credentials = append(credentials, keys.lookup(repository)...)
	}
	return credentials, lacking, nil
}

// podKeyring returns the credentials of a pod's valid pull secrets, even if another is malformed, and the names of
// those that it cannot get in time.
func (p *Puller) podKeyring(ctx context.Context, pod *v1.Pod) (keys keyring, missing []string, malformed error) {
	ctx, cancel := context.WithTimeout(ctx, secretsTimeout)
	defer cancel()
	keys = keyring{}
	dataKeys := map[v1.SecretType]string{v1.SecretTypeDockerConfigJson: v1.DockerConfigJsonKey, v1.SecretTypeDockercfg: v1.DockerConfigKey}
	for _, ref := range pod.Spec.ImagePullSecrets {
		if ref.Name == "" {
			continue
		}
		secret, err := p.secrets.Secret(ctx, pod.Namespace, ref.Name)
		if err != nil {
			missing = append(missing, ref.Name)
		} else if data := secret.Data[dataKeys[secret.Type]]; len(data) > 0 {
			if err := keys.addDockerConfig(data, secret.Type == v1.SecretTypeDockercfg, secret); err != nil {
				malformed = cmp.Or(malformed, fmt.Errorf("image pull secret %s/%s: %w", pod.Namespace, secret.Name, err))
			}
		}
	}
	return keys, missing, malformed
}

// nodeFiles lists the paths of the node's Docker config files, in order of precedence.
func nodeFiles(rootDir string) []string {
	home := filepath.Join("/", os.Getenv("HOME"))
	var files []string
	for _, dir := range []string{rootDir, ".", filepath.Join(home, ".docker"), "/.docker"} {
		files = append(files, filepath.Join(dir, "config.json"))
	}
	for _, dir := range []string{rootDir, ".", home, "/"} {
		files = append(files, filepath.Join(dir, legacyFile))
	}
	return files
}

// nodeKeyring reads the first usable file. It does so for each pull, so an edit needs no restart.
func nodeKeyring(files []string) keyring {
	for _, file := range files {
		keys := keyring{}
		data, err := textfile.Read(file, maxFileSize)
		if err == nil {
			err = keys.addDockerConfig(data, filepath.Base(file) == legacyFile, nil)
		}
		if err == nil {
			return keys
		}
		if !errors.Is(err, fs.ErrNotExist) {
			slog.Warn("Skipping a file of registry credentials", "file", file, "err", err)
		}
	}
	return nil
}
