package images

import (
	"context"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	configv1beta1 "k8s.io/kubelet/config/v1beta1"

	"keelson/cri/spec"
)

// maxGranted bounds the Secrets, and the service accounts, that are recorded for an image and repository. The
// oldest is dropped, and its pods must pull again.
const maxGranted = 100

// A grant lists the credentials whose pods may use a present image without a pull.
type grant = configv1beta1.ImagePullCredentials

// merge returns the union of two grants, and changes neither argument.
func merge(have, more grant) (_ grant, changed bool) {
	if have.NodePodsAccessible || more.NodePodsAccessible {
		return grant{NodePodsAccessible: true}, !have.NodePodsAccessible
	}
	secrets, newSecrets := union(have.KubernetesSecrets, more.KubernetesSecrets)
	accounts, newAccounts := union(have.KubernetesServiceAccounts, more.KubernetesServiceAccounts)
	return grant{KubernetesSecrets: secrets, KubernetesServiceAccounts: accounts}, newSecrets || newAccounts
}

func union[T comparable](have, more []T) (all []T, changed bool) {
	all = slices.Clone(have)
	for _, item := range more {
		if !slices.Contains(all, item) {
			all, changed = append(all, item), true
		}
	}
	return all[max(0, len(all)-maxGranted):], changed
}

// grantOf returns the sources of the credential that a registry has accepted. An anonymous pull, or one with
// the node's credentials, grants the image to every pod.
func grantOf(accepted credential, credentials []credential) (g grant) {
	g.NodePodsAccessible = len(credentials) == 0
	for _, c := range credentials {
		switch {
		case c.withoutSource() != accepted:
		case c.secret.Name != "":
			g.KubernetesSecrets = append(g.KubernetesSecrets, c.secret)
		case c.account.Name != "":
			g.KubernetesServiceAccounts = append(g.KubernetesServiceAccounts, c.account)
		default:
			return grant{NodePodsAccessible: true}
		}
	}
	return g
}

// Verification says which images on the node a pod may use without credentials for them.
type Verification struct {
	// Policy is NeverVerifyPreloadedImages if it is empty.
	Policy configv1beta1.ImagePullCredentialsVerificationPolicy
	// Allowlist holds repositories, and prefixes that end in "/*". An entry matches a repository in any of its spellings.
	Allowlist []string
}

// IsAllowlistEntry reports whether text may stand in an Allowlist.
func IsAllowlistEntry(text string) bool {
	if prefix, wild := strings.CutSuffix(text, "/*"); wild {
		return prefix != "" && !strings.ContainsAny(prefix, "* \t")
	}
	n, err := parseName(text)
	return err == nil && n.tagged != text // the default tag was added, so it has neither tag nor digest
}

// exempts reports whether the policy skips verification for an image that is preloaded under these repositories.
func (v Verification) exempts(preloadedAs []string) bool {
	switch v.Policy {
	case configv1beta1.NeverVerify:
		return true
	case configv1beta1.AlwaysVerify:
		return false
	case configv1beta1.NeverVerifyAllowlistedImages:
		var repositories []string
		for _, repository := range preloadedAs {
			repositories = append(repositories, spellings(repository)...)
		}
		return slices.ContainsFunc(v.Allowlist, func(pattern string) bool {
			prefix, wild := strings.CutSuffix(pattern, "*")
			return slices.ContainsFunc(repositories, func(repository string) bool {
				return pattern == repository || wild && strings.HasPrefix(repository, prefix)
			})
		})
	}
	return len(preloadedAs) > 0
}

// mayUse reports whether a pod may use an image that is present. If not, it must verify its credentials by a pull.
func (p *Puller) mayUse(ctx context.Context, r *request, image *rt.Image) bool {
	preloadedAs, granted := p.records.lookup(image, r.name)
	result := "mustAuthenticate"
	if p.options.Verification.exempts(preloadedAs) {
		result = "credentialPolicyAllowed"
	} else if p.isGranted(ctx, r.pod, image, granted) {
		result = "credentialRecordFound"
	}
	p.metrics.checks.WithLabelValues(result).Inc()
	return result != "mustAuthenticate"
}

// isGranted reports whether one of an image's grants, which are by repository, covers a pod.
func (p *Puller) isGranted(ctx context.Context, pod *v1.Pod, image *rt.Image, granted map[string]grant) bool {
	for _, g := range granted {
		if g.NodePodsAccessible {
			return true
		}
	}
	if p.alreadyUses(ctx, pod, image) {
		return true
	}
	for repository, g := range granted {
		if p.hasGrantedSecret(ctx, pod, image, repository, g) || p.hasGrantedAccount(ctx, pod, g) {
			return true
		}
	}
	return false
}

// alreadyUses reports whether the pod has a container that uses the image, so that it can restart after its
// Secret is deleted. It asks the runtime, because clients other than the node can write a pod's status.
func (p *Puller) alreadyUses(ctx context.Context, pod *v1.Pod, image *rt.Image) bool {
	is := func(ref string) bool { return ref == image.GetId() || slices.Contains(image.GetRepoDigests(), ref) }
	// After an error, the pod's credentials are checked as usual.
	list, _ := p.runtime.ListContainers(ctx, &rt.ListContainersRequest{
		Filter: &rt.ContainerFilter{LabelSelector: map[string]string{spec.LabelPodUID: string(pod.UID)}},
	})
	return slices.ContainsFunc(list.GetContainers(), func(c *rt.Container) bool {
		if slices.ContainsFunc(imageRefs(c), is) {
			return true
		}
		if !hasImageVolume(pod) {
			return false
		}
		mounted, _ := mountedImages(ctx, p.runtime, c)
		return slices.ContainsFunc(mounted, is)
	})
}

// hasGrantedSecret reports whether a pull secret of the pod has pulled the image, or holds the same credential
// as one that has.
func (p *Puller) hasGrantedSecret(ctx context.Context, pod *v1.Pod, image *rt.Image, repository string, g grant) bool {
	if len(g.KubernetesSecrets) == 0 {
		return false
	}
	keys, _, _ := p.podKeyring(ctx, pod) // A malformed Secret is reported by the pull that follows.
	for _, c := range keys.lookup(repository) {
		for _, s := range g.KubernetesSecrets {
			if s.CredentialHash == c.secret.CredentialHash || s.UID == c.secret.UID && s.Namespace == c.secret.Namespace && s.Name == c.secret.Name {
				// Record this Secret too, so that it still matches after its password changes.
				p.records.extend(image.GetId(), repository, grant{KubernetesSecrets: []configv1beta1.ImagePullSecret{c.secret}})
				return true
			}
		}
	}
	return false
}

func (p *Puller) hasGrantedAccount(ctx context.Context, pod *v1.Pod, g grant) bool {
	return p.options.Accounts != nil && slices.ContainsFunc(g.KubernetesServiceAccounts, func(granted configv1beta1.ImagePullServiceAccount) bool {
		if granted.Namespace != pod.Namespace || granted.Name != pod.Spec.ServiceAccountName {
			return false
		}
		ctx, cancel := context.WithTimeout(ctx, secretsTimeout)
		defer cancel()
		account, err := p.options.Accounts.ServiceAccount(ctx, granted.Namespace, granted.Name)
		return err == nil && string(account.UID) == granted.UID
	})
}
