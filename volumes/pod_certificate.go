package volumes

import (
	"context"
	"errors"
	"io/fs"
	"path/filepath"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/safepath"
)

// maxCredentialFile is well above a key and the longest chain that the API server accepts.
const maxCredentialFile = 1 << 20

// Certificates keeps a key and a certificate for each podCertificate source. When it has a new
// pair, it makes the pod's worker call Sync.
type Certificates interface {
	// Track starts to keep a source's certificate, unless it already does. It does not wait.
	// existing returns the key and chain, in PEM, that an earlier run left in the volume.
	Track(ctx context.Context, pod *v1.Pod, volume string, source *v1.PodCertificateProjection, existing func() []byte)
	// Get returns a tracked source's key and chain, in PEM.
	Get(ctx context.Context, uid types.UID, volume string, source *v1.PodCertificateProjection) (key, chain string, err error)
	Forget(uid types.UID)
}

func podCertificateSource(p *v1.PodCertificateProjection) source {
	paths := slices.DeleteFunc([]string{p.CredentialBundlePath, p.KeyPath, p.CertificateChainPath}, func(path string) bool { return path == "" })
	s := source{requiredPaths: paths, unsupportedField: fieldIf(p.User != nil, "podCertificate.user")}
	s.prefetch = func(ctx context.Context, v *Volumes, r request) {
		if v.checkCertificates() != nil {
			return
		}
		dir := v.layout.volume(r.pod.UID, projectionOf(r.volume).plugin, r.volume.Name)
		v.options.Certificates.Track(ctx, r.pod, r.volume.Name, p, func() []byte { return readCredentials(dir, p) })
	}
	s.fetch = func(ctx context.Context, v *Volumes, r request) (fetched, error) {
		if err := v.checkCertificates(); err != nil {
			return fetched{}, err
		}
		pod, volume := r.pod, r.volume.Name
		key, chain, err := v.options.Certificates.Get(ctx, pod.UID, volume, p)
		return fetched{addFiles: func(b *payloadBuilder, mode fs.FileMode) error {
			texts := map[string]string{p.CredentialBundlePath: key + chain, p.KeyPath: key, p.CertificateChainPath: chain}
			for _, path := range paths {
				if err := b.add(path, tokenFile(pod, volume, texts[path], mode)); err != nil {
					return err
				}
			}
			return nil
		}}, err
	}
	return s
}

// checkCertificates returns the reason that this node gets no certificates for pods, or nil.
func (v *Volumes) checkCertificates() error {
	switch {
	case v.options.Certificates == nil:
		return errors.New("a podCertificate needs an API server, and this node has none")
	case v.options.Gates.TurnedOff("PodCertificateRequest"):
		return errors.New("the feature gate PodCertificateRequest is off on this node")
	}
	return nil
}

// readCredentials returns what a volume holds of a source's key and chain. It leaves out a file that it cannot read.
func readCredentials(dir string, p *v1.PodCertificateProjection) (text []byte) {
	paths := []string{p.KeyPath, p.CertificateChainPath}
	if p.CredentialBundlePath != "" {
		paths = []string{p.CredentialBundlePath}
	}
	for _, path := range paths {
		if data, err := safepath.ReadFile(dir, filepath.Join(dataLink, path), maxCredentialFile); err == nil {
			text = append(text, data...)
		}
	}
	return text
}
