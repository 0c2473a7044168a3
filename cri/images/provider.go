package images

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	configv1 "k8s.io/kubelet/config/v1"
	configv1beta1 "k8s.io/kubelet/config/v1beta1"
)

const (
	// pluginTimeout bounds all that one provider does for one pull.
	pluginTimeout = time.Minute
	// tokenSeconds is the lifetime of a token for a provider: the API server's default.
	tokenSeconds = 3600
)

type provider struct {
	configv1.CredentialProvider
	program  string
	accounts Accounts
	metrics  *metrics

	runs singleflight[cacheKey, map[string]credential]
	// cache maps a cacheKey to the map[string]credential of a response.
	cache *cache.Expiring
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
		return p.fetch(ctx, id, repository)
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

// fetch returns a cached response, or else runs the program and caches by its cacheKeyType and cacheDuration.
func (p *provider) fetch(ctx context.Context, id identity, repository string) (map[string]credential, error) {
	registry, _, _ := strings.Cut(repository, "/")
	for _, scope := range []string{repository, registry, ""} {
		if credentials, ok := p.cache.Get(cacheKey{id.digest, scope}); ok {
			return credentials.(map[string]credential), nil
		}
	}
	began := time.Now()
	reply, err := p.run(ctx, id, repository)
	p.metrics.providerTimes.WithLabelValues(p.Name).Observe(time.Since(began).Seconds())
	if err != nil {
		if ctx.Err() == nil {
			p.metrics.providerErrors.WithLabelValues(p.Name).Inc()
		}
		return nil, err
	}
	for _, c := range reply.Auth {
		if id.token != "" && c.Password == id.token && !p.cachesByToken() {
			return nil, errors.New("it returned one pod's token as a password, which needs tokenAttributes.cacheType: Token")
		}
	}
	scope, ok := map[string]string{"Image": repository, "Registry": registry, "Global": ""}[reply.CacheKeyType]
	if !ok {
		return nil, fmt.Errorf("its cacheKeyType is %q; want Image, Registry or Global", reply.CacheKeyType)
	}
	if ttl := cmp.Or(reply.CacheDuration, p.DefaultCacheDuration).Duration; ttl > 0 {
		p.cache.Set(cacheKey{id.digest, scope}, reply.Auth, ttl)
	}
	return reply.Auth, nil
}

type pluginRequest struct {
	metav1.TypeMeta
	Image       string            `json:"image"`
	Token       string            `json:"serviceAccountToken,omitempty"`
	Annotations map[string]string `json:"serviceAccountAnnotations,omitempty"`
}

type pluginReply struct {
	metav1.TypeMeta
	CacheKeyType  string                `json:"cacheKeyType"`
	CacheDuration *metav1.Duration      `json:"cacheDuration"`
	Auth          map[string]credential `json:"auth"`
}

// run executes the provider's program, with a request on its stdin and a response on its stdout.
func (p *provider) run(ctx context.Context, id identity, repository string) (*pluginReply, error) {
	request, _ := json.Marshal(pluginRequest{ // it holds only strings
		TypeMeta: metav1.TypeMeta{APIVersion: p.APIVersion, Kind: "CredentialProviderRequest"},
		Image:    repository, Token: id.token, Annotations: id.annotations,
	})
	// The run is shared and outlives the caller that began it, so it needs a deadline of its own.
	ctx, cancel := context.WithTimeout(ctx, pluginTimeout)
	defer cancel()
	stdout, stderr := &limitedBuffer{limit: maxFileSize + 1}, &limitedBuffer{limit: 4 << 10}
	cmd := exec.CommandContext(ctx, p.program, p.Args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(append(request, '\n')), stdout, stderr
	cmd.WaitDelay = time.Second // a child that it leaves behind may hold the pipes
	cmd.Env = os.Environ()
	for _, variable := range p.Env {
		cmd.Env = append(cmd.Env, variable.Name+"="+variable.Value)
	}
	if err := cmd.Run(); err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		return nil, fmt.Errorf("run %s: %w: %s", p.program, err, bytes.TrimSpace(stderr.data))
	}
	if len(stdout.data) > maxFileSize {
		return nil, fmt.Errorf("its output exceeds %d bytes", maxFileSize)
	}
	var reply pluginReply
	if json.Unmarshal(stdout.data, &reply) != nil {
		// The decoder's error could quote a password.
		return nil, errors.New("its output is not a CredentialProviderResponse in JSON")
	}
	if reply.Kind != "CredentialProviderResponse" || reply.APIVersion != p.APIVersion {
		return nil, fmt.Errorf("it returned %q of %q; want CredentialProviderResponse of %s", reply.Kind, reply.APIVersion, p.APIVersion)
	}
	return &reply, nil
}

// A limitedBuffer keeps the first limit bytes that are written to it, and discards the rest.
type limitedBuffer struct {
	limit int
	data  []byte
}

func (b *limitedBuffer) Write(data []byte) (int, error) {
	b.data = append(b.data, data[:min(len(data), b.limit-len(b.data))]...)
	return len(data), nil
}
