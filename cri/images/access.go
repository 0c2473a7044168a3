package images

import (
	"context"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	configv1beta1 "k8s.io/kubelet/config/v1beta1"
)

// maxGranted bounds the Secrets, and the accounts, that are kept for an image
// and repository. The oldest goes, and has to ask the registry again.
const maxGranted = 100

// A grant says who may use an image without asking the registry.
type grant = configv1beta1.ImagePullCredentials

// merge changes neither argument.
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

// grantOf says who has the login that a registry has accepted. Everyone has
// the node's logins, and everyone may pull with none.
func grantOf(accepted login, logins []login) (g grant) {
	g.NodePodsAccessible = len(logins) == 0
	for _, l := range logins {
		switch {
		case l.bare() != accepted:
		case l.secret.Name != "":
			g.KubernetesSecrets = append(g.KubernetesSecrets, l.secret)
		case l.account.Name != "":
			g.KubernetesServiceAccounts = append(g.KubernetesServiceAccounts, l.account)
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
	// Allowlist holds repositories, and prefixes that end in "/*".
	Allowlist []string
}

// IsAllowlistEntry reports whether text may stand in an Allowlist.
func IsAllowlistEntry(text string) bool {
	if prefix, wild := strings.CutSuffix(text, "/*"); wild {
		return prefix != "" && !strings.ContainsAny(prefix, "* \t")
	}
	n, err := parseName(text)
	return err == nil && n.repository == text
}

func (v Verification) exempts(preloadedAs []string) bool {
	switch v.Policy {
	case configv1beta1.NeverVerify:
		return true
	case configv1beta1.AlwaysVerify:
		return false
	case configv1beta1.NeverVerifyAllowlistedImages:
		return slices.ContainsFunc(v.Allowlist, func(pattern string) bool {
			prefix, wild := strings.CutSuffix(pattern, "*")
			return slices.ContainsFunc(preloadedAs, func(repository string) bool {
				return pattern == repository || wild && strings.HasPrefix(repository, prefix)
			})
		})
	}
	return len(preloadedAs) > 0
}

// mayUse reports whether a pod may have an image that is on the node. If not, only a pull can show that it may.
func (p *Puller) mayUse(ctx context.Context, r *request, image *rt.Image) bool {
	preloadedAs, granted := p.records.lookup(image, r.name)
	if p.verification.exempts(preloadedAs) {
		return true
	}
	for _, g := range granted {
		if g.NodePodsAccessible {
			return true
		}
	}
	if p.alreadyUses(ctx, r.pod, image) {
		return true
	}
	for repository, g := range granted {
		if secret, ok := p.grantedSecret(ctx, r.pod, repository, g); ok {
			// So that this Secret is still known after its password changes.
			p.records.extend(image.GetId(), repository, grant{KubernetesSecrets: []configv1beta1.ImagePullSecret{secret}})
			return true
		}
		if p.hasGrantedAccount(ctx, r.pod, g) {
			return true
		}
	}
	return false
}

// alreadyUses lets a pod's containers restart after its Secret has gone. It asks
// the runtime, since others than the node can write a pod's status.
func (p *Puller) alreadyUses(ctx context.Context, pod *v1.Pod, image *rt.Image) bool {
	is := func(ref string) bool { return ref == image.GetId() || slices.Contains(image.GetRepoDigests(), ref) }
	mountsImages := slices.ContainsFunc(pod.Spec.Volumes, func(v v1.Volume) bool { return v.Image != nil })
	// An error leaves the pod to its credentials.
	list, _ := p.runtime.ListContainers(ctx, &rt.ListContainersRequest{
		Filter: &rt.ContainerFilter{LabelSelector: map[string]string{"io.kubernetes.pod.uid": string(pod.UID)}},
	})
	return slices.ContainsFunc(list.GetContainers(), func(c *rt.Container) bool {
		if slices.ContainsFunc(imageRefs(c), is) {
			return true
		}
		if !mountsImages {
			return false
		}
		reply, _ := p.runtime.ContainerStatus(ctx, &rt.ContainerStatusRequest{ContainerId: c.GetId()})
		return slices.ContainsFunc(reply.GetStatus().GetMounts(), func(m *rt.Mount) bool { return is(m.GetImage().GetImage()) })
	})
}

// grantedSecret finds a Secret of the pod's that has pulled the image, or that holds the login of one that has.
func (p *Puller) grantedSecret(ctx context.Context, pod *v1.Pod, repository string, g grant) (configv1beta1.ImagePullSecret, bool) {
	if len(g.KubernetesSecrets) > 0 {
		ring, _ := p.podKeyring(ctx, pod) // the pull that follows names a malformed Secret
		for _, l := range ring.lookup(repository) {
			if slices.ContainsFunc(g.KubernetesSecrets, func(s configv1beta1.ImagePullSecret) bool {
				return s.CredentialHash == l.secret.CredentialHash || s.UID == l.secret.UID && s.Namespace == l.secret.Namespace && s.Name == l.secret.Name
			}) {
				return l.secret, true
			}
		}
	}
	return configv1beta1.ImagePullSecret{}, false
}

func (p *Puller) hasGrantedAccount(ctx context.Context, pod *v1.Pod, g grant) bool {
	return p.accounts != nil && slices.ContainsFunc(g.KubernetesServiceAccounts, func(granted configv1beta1.ImagePullServiceAccount) bool {
		if granted.Namespace != pod.Namespace || granted.Name != pod.Spec.ServiceAccountName {
			return false
		}
		ctx, cancel := context.WithTimeout(ctx, secretsTimeout)
		defer cancel()
		account, err := p.accounts.ServiceAccount(ctx, granted.Namespace, granted.Name)
		return err == nil && string(account.UID) == granted.UID
	})
}
