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
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"keelson/internal/podspec"
	"keelson/internal/textfile"
)

const (
	// maxFileSize bounds a configuration file and a credential provider's output.
	maxFileSize = 1 << 20
	// secretsTimeout bounds the wait for secrets that a pull needs.
	secretsTimeout = 10 * time.Second
	// checkTimeout bounds the wait for secrets that only a warning needs.
	checkTimeout = 250 * time.Millisecond

	legacyFile = ".dockercfg"
)

// credentials returns a pod's credentials for a repository in the order to try: its pull secrets, the node's
// Docker config, the credential providers. A provider that fails does not stop the pull, since the image may
// not need it.
func (p *Puller) credentials(ctx context.Context, pod *v1.Pod, repository string) (credentials []credential, failedProviders []string, err error) {
	own, err := p.podKeyring(ctx, pod)
	if err != nil {
		return nil, nil, err
	}
	provided := keyring{}
	for _, provider := range p.providers {
		if err := provider.provide(ctx, pod, repository, provided); err != nil {
			if ctx.Err() != nil {
				return nil, nil, ctx.Err()
			}
			slog.Error("Image credential provider failed", "provider", provider.Name, "image", repository, "pod", pod.Namespace+"/"+pod.Name, "err", err)
			failedProviders = append(failedProviders, provider.Name)
		}
	}
	for _, keys := range []keyring{own, nodeKeyring(p.nodeFiles), provided} {
		credentials = append(credentials, keys.lookup(repository)...)
	}
	return credentials, failedProviders, nil
}

// podKeyring returns the credentials of a pod's valid pull secrets, even if another is malformed.
func (p *Puller) podKeyring(ctx context.Context, pod *v1.Pod) (keys keyring, malformed error) {
	keys = keyring{}
	dataKeys := map[v1.SecretType]string{v1.SecretTypeDockerConfigJson: v1.DockerConfigJsonKey, v1.SecretTypeDockercfg: v1.DockerConfigKey}
	for _, secret := range p.pullSecrets(ctx, pod, secretsTimeout, true) {
		data := secret.Data[dataKeys[secret.Type]]
		if len(data) == 0 {
			continue
		}
		if err := keys.addDockerConfig(data, secret.Type == v1.SecretTypeDockercfg, secret); err != nil {
			malformed = cmp.Or(malformed, fmt.Errorf("image pull secret %s/%s: %w", pod.Namespace, secret.Name, err))
		}
	}
	return keys, malformed
}

// checkSecrets warns once per pod of missing pull secrets although the image is present, because the pod would
// fail on a node without it.
func (p *Puller) checkSecrets(ctx context.Context, pod *v1.Pod) {
	if len(pod.Spec.ImagePullSecrets) == 0 {
		return
	}
	if _, checked := p.secretsChecked.LoadOrStore(pod.UID, nil); !checked {
		p.pullSecrets(ctx, pod, checkTimeout, false)
	}
}

// pullSecrets returns the pod's pull secrets that it can get in time, and records an event for the others. Unless
// they are needed, it reports only those that are NotFound.
func (p *Puller) pullSecrets(ctx context.Context, pod *v1.Pod, timeout time.Duration, needed bool) (secrets []*v1.Secret) {
	bounded, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var missing []string
	for _, ref := range pod.Spec.ImagePullSecrets {
		if ref.Name == "" {
			continue
		}
		switch secret, err := p.secrets.Secret(bounded, pod.Namespace, ref.Name); {
		case err == nil:
			secrets = append(secrets, secret)
		case needed || apierrors.IsNotFound(err):
			missing = append(missing, ref.Name)
		}
	}
	if len(missing) > 0 && ctx.Err() == nil {
		p.events.Eventf(podspec.Reference(pod, ""), v1.EventTypeWarning, "FailedToRetrieveImagePullSecret",
			"Unable to retrieve some image pull secrets (%s); attempting to pull the image may not succeed.", strings.Join(missing, ", "))
	}
	return secrets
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
