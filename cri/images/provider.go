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

// A provider is a program that gives logins for some registries, and its cached answers.
type provider struct {
	configv1.CredentialProvider
	program  string
	accounts Accounts

	runs  shared[cacheKey, map[string]login]
	mu    sync.Mutex
	cache map[cacheKey]cached
}

// An identity is on whose behalf a provider is asked. The zero value is the node.
type identity struct {
	account     configv1beta1.ImagePullServiceAccount
	token       string
	annotations map[string]string
	// digest is equal for identities that may share an answer.
	digest [sha256.Size]byte
}

type cacheKey struct {
	identity [sha256.Size]byte
	// scope is a repository, a registry, or empty for all.
	scope string
}

type cached struct {
	logins  map[string]login
	expires time.Time
}

// provide adds the provider's logins to ring, if it serves this repository and this pod.
func (p *provider) provide(ctx context.Context, pod *v1.Pod, repository string, ring keyring) error {
	if !slices.ContainsFunc(p.MatchImages, func(pattern string) bool { return matches(pattern, repository) }) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, pluginTimeout)
	defer cancel()
	who, served, err := p.identify(ctx, pod)
	if err != nil || !served {
		return err
	}
	logins, err := p.runs.do(ctx, cacheKey{who.digest, repository}, func(ctx context.Context) (map[string]login, error) {
		if logins, ok := p.recall(who, repository); ok {
			return logins, nil
		}
		return p.ask(ctx, who, repository)
	})
	for _, address := range slices.Sorted(maps.Keys(logins)) {
		l := logins[address]
		l.account = who.account
		ring.add(address, l)
	}
	return err
}

// identify reports, with served, whether the pod has the account that the provider requires.
func (p *provider) identify(ctx context.Context, pod *v1.Pod) (who identity, served bool, err error) {
	wants := p.TokenAttributes
	switch {
	case wants == nil:
		return identity{}, true, nil
	case pod.Spec.ServiceAccountName == "":
		return identity{}, !*wants.RequireServiceAccount, nil
	case p.accounts == nil:
		return identity{}, false, errors.New("a service account token needs an API server")
	}
	account, err := p.accounts.ServiceAccount(ctx, pod.Namespace, pod.Spec.ServiceAccountName)
	if err != nil {
		return identity{}, false, fmt.Errorf("get service account: %w", err)
	}
	who.account = configv1beta1.ImagePullServiceAccount{UID: string(account.UID), Namespace: pod.Namespace, Name: account.Name}
	who.annotations = map[string]string{}
	for _, key := range slices.Concat(wants.RequiredServiceAccountAnnotationKeys, wants.OptionalServiceAccountAnnotationKeys) {
		if value, ok := account.Annotations[key]; ok {
			who.annotations[key] = value
		} else if slices.Contains(wants.RequiredServiceAccountAnnotationKeys, key) {
			return identity{}, false, nil
		}
	}
	if who.token, _, err = p.accounts.Token(ctx, pod, []string{wants.ServiceAccountTokenAudience}, tokenSeconds); err != nil {
		return identity{}, false, fmt.Errorf("get service account token: %w", err)
	}
	text := fmt.Appendf(nil, "%q %q %q %q", pod.Namespace, account.Name, account.UID, who.annotations)
	if p.cachesByToken() {
		text = append(text, who.token...)
	}
	who.digest = sha256.Sum256(text)
	return who, true, nil
}

func (p *provider) cachesByToken() bool {
	return p.TokenAttributes != nil && p.TokenAttributes.CacheType == configv1.TokenServiceAccountTokenCacheType
}

func (p *provider) recall(who identity, repository string) (map[string]login, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(p.cache, func(_ cacheKey, entry cached) bool { return !now.Before(entry.expires) })
	for _, scope := range []string{repository, registry(repository), ""} {
		if entry, ok := p.cache[cacheKey{who.digest, scope}]; ok {
			return entry.logins, true
		}
	}
	return nil, false
}

// ask runs the program, and keeps its answer as widely and as long as that says.
func (p *provider) ask(ctx context.Context, who identity, repository string) (map[string]login, error) {
	reply, err := p.run(ctx, who, repository)
	if err != nil {
		return nil, err
	}
	for _, l := range reply.Auth {
		if who.token != "" && l.Password == who.token && !p.cachesByToken() {
			return nil, errors.New("it returned one pod's token as a password, which needs tokenAttributes.cacheType: Token")
		}
	}
	scope, ok := map[string]string{"Image": repository, "Registry": registry(repository), "Global": ""}[reply.CacheKeyType]
	if !ok {
		return nil, fmt.Errorf("its cacheKeyType is %q; want Image, Registry or Global", reply.CacheKeyType)
	}
	keep := p.DefaultCacheDuration.Duration
	if reply.CacheDuration != nil {
		keep = reply.CacheDuration.Duration
	}
	if keep > 0 {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.cache[cacheKey{who.digest, scope}] = cached{reply.Auth, time.Now().Add(keep)}
	}
	return reply.Auth, nil
}

func registry(repository string) string {
	host, _, _ := strings.Cut(repository, "/")
	return host
}
