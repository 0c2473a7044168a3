package images

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	configv1 "k8s.io/kubelet/config/v1"
	configv1beta1 "k8s.io/kubelet/config/v1beta1"
)

// tokenSeconds is the lifetime of a token for a provider: the API server's default.
const tokenSeconds = 3600

// A provider is a credential provider plugin and its cached responses.
type provider struct {
	configv1.CredentialProvider
	program  string
	accounts Accounts

	runs  singleflight[cacheKey, map[string]credential]
	mu    sync.Mutex
	cache map[cacheKey]cacheEntry
}

// An identity is the service account on whose behalf a provider is run. The zero value is the node.
type identity struct {
	account     configv1beta1.ImagePullServiceAccount
	token       string
	annotations map[string]string
	// digest is equal for identities that may share a cached response.
	digest [sha256.Size]byte
}

type cacheKey struct {
	identity [sha256.Size]byte
	// scope is a repository, a registry, or empty for all.
	scope string
}

type cacheEntry struct {
	credentials map[string]credential
	expires     time.Time
}

// provide adds the provider's credentials to keys, if it applies to this repository and pod.
func (p *provider) provide(ctx context.Context, pod *v1.Pod, repository string, keys keyring) error {
	if !slices.ContainsFunc(p.MatchImages, func(pattern string) bool { return matches(pattern, repository) }) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, pluginTimeout)
	defer cancel()
	id, applies, err := p.identify(ctx, pod)
	if err != nil || !applies {
		return err
	}
	credentials, err := p.runs.do(ctx, cacheKey{id.digest, repository}, func(ctx context.Context) (map[string]credential, error) {
		if credentials, ok := p.lookupCache(id, repository); ok {
			return credentials, nil
		}
		return p.runAndCache(ctx, id, repository)
	})
	for _, address := range slices.Sorted(maps.Keys(credentials)) {
		c := credentials[address]
		c.account = id.account
		keys.add(address, c)
	}
	return err
}

// identify returns the identity to send for a pod. applies is false if the pod lacks the service account or
// the annotations that the provider requires.
func (p *provider) identify(ctx context.Context, pod *v1.Pod) (id identity, applies bool, err error) {
	attributes := p.TokenAttributes
	switch {
	case attributes == nil:
		return identity{}, true, nil
	case pod.Spec.ServiceAccountName == "":
		return identity{}, !*attributes.RequireServiceAccount, nil
	case p.accounts == nil:
		return identity{}, false, errors.New("a service account token needs an API server")
	}
	account, err := p.accounts.ServiceAccount(ctx, pod.Namespace, pod.Spec.ServiceAccountName)
	if err != nil {
		return identity{}, false, fmt.Errorf("get service account: %w", err)
	}
	id.account = configv1beta1.ImagePullServiceAccount{UID: string(account.UID), Namespace: pod.Namespace, Name: account.Name}
	id.annotations = map[string]string{}
	for _, key := range slices.Concat(attributes.RequiredServiceAccountAnnotationKeys, attributes.OptionalServiceAccountAnnotationKeys) {
		if value, ok := account.Annotations[key]; ok {
			id.annotations[key] = value
		} else if slices.Contains(attributes.RequiredServiceAccountAnnotationKeys, key) {
			return identity{}, false, nil
		}
	}
	if id.token, _, err = p.accounts.Token(ctx, pod, []string{attributes.ServiceAccountTokenAudience}, tokenSeconds); err != nil {
		return identity{}, false, fmt.Errorf("get service account token: %w", err)
	}
	text := fmt.Appendf(nil, "%q %q %q %q", pod.Namespace, account.Name, account.UID, id.annotations)
	if p.cachesByToken() {
		text = append(text, id.token...)
	}
	id.digest = sha256.Sum256(text)
	return id, true, nil
}

func (p *provider) cachesByToken() bool {
	return p.TokenAttributes != nil && p.TokenAttributes.CacheType == configv1.TokenServiceAccountTokenCacheType
}

func (p *provider) lookupCache(id identity, repository string) (map[string]credential, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(p.cache, func(_ cacheKey, entry cacheEntry) bool { return !now.Before(entry.expires) })
	for _, scope := range []string{repository, registry(repository), ""} {
		if entry, ok := p.cache[cacheKey{id.digest, scope}]; ok {
			return entry.credentials, true
		}
	}
	return nil, false
}

// runAndCache runs the program, and caches its response by its cacheKeyType and cacheDuration.
func (p *provider) runAndCache(ctx context.Context, id identity, repository string) (map[string]credential, error) {
	reply, err := p.run(ctx, id, repository)
	if err != nil {
		return nil, err
	}
	for _, c := range reply.Auth {
		if id.token != "" && c.Password == id.token && !p.cachesByToken() {
			return nil, errors.New("it returned one pod's token as a password, which needs tokenAttributes.cacheType: Token")
		}
	}
	scope, ok := map[string]string{"Image": repository, "Registry": registry(repository), "Global": ""}[reply.CacheKeyType]
	if !ok {
		return nil, fmt.Errorf("its cacheKeyType is %q; want Image, Registry or Global", reply.CacheKeyType)
	}
	ttl := p.DefaultCacheDuration.Duration
	if reply.CacheDuration != nil {
		ttl = reply.CacheDuration.Duration
	}
	if ttl > 0 {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.cache[cacheKey{id.digest, scope}] = cacheEntry{reply.Auth, time.Now().Add(ttl)}
	}
	return reply.Auth, nil
}

func registry(repository string) string {
	host, _, _ := strings.Cut(repository, "/")
	return host
}
