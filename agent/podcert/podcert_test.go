package podcert

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/apimachinery/pkg/watch"
)

func run(t *testing.T, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) { test(newFixture(t)) })
}

func TestACertificateIsRequestedAndRenewedWithANewKey(t *testing.T) {
	run(t, func(f *fixture) {
		f.spec.MaxExpirationSeconds, f.spec.UserAnnotations = new(int32(86400)), map[string]string{"a.test/role": "web"}
		f.track("")
		s := f.latest.Spec
		got := fmt.Sprintln(s.SignerName, s.PodName, s.PodUID, s.ServiceAccountName, s.ServiceAccountUID, s.NodeName, s.NodeUID,
			*s.MaxExpirationSeconds, s.UnverifiedUserAnnotations, f.latest.OwnerReferences[0].UID)
		if want := "a.test/ca web pod-uid robot account-uid node1 node-uid 86400 map[a.test/role:web] pod-uid\n"; got != want {
			f.t.Errorf("the request has %swant %s", got, want)
		}
		f.wantError(`signer "a.test/ca": the signer has not answered PodCertificateRequest shop/req-1`)
		f.want("not_yet_issued", 1)
		f.wakes = 0
		first := f.issue(2 * time.Hour)
		firstKey := f.wantChain(first)
		if f.wakes != 1 || !f.watcher.IsStopped() {
			f.t.Errorf("the pod was woken %d times; the watch has stopped: %t", f.wakes, f.watcher.IsStopped())
		}

		f.sleep(2*time.Hour - time.Second)
		f.want("fresh", 1)
		f.sleep(maxJitter + time.Second)
		f.want("fresh", 2)
		f.wantChain(first)
		if f.wantChain(f.issue(23*time.Hour)) == firstKey {
			f.t.Error("the key was used again")
		}
		f.sleep(22 * time.Hour) // past the end of the first certificate
		f.want("fresh", 2)
		f.Forget(f.pod.UID)
		if f.sleep(48 * time.Hour); f.requests != 2 || len(f.warnings) > 0 {
			f.t.Errorf("after the pod's end: %d requests, warnings %q", f.requests, f.warnings)
		}
	})
}

func TestAWaitingPodGetsItsCertificateAtOnce(t *testing.T) {
	run(t, func(f *fixture) {
		f.track("")
		began := time.Now()
		go func() {
			time.Sleep(time.Second)
			f.issue(time.Hour)
		}()
		if _, chain, err := f.Get(f.t.Context(), f.pod.UID, "tls", f.spec); chain == "" || time.Since(began) != time.Second {
			f.t.Errorf("got %q, %v after %v", chain, err, time.Since(began))
		}
	})
}

func TestAnOutageKeepsTheCertificateAndWarnsOnce(t *testing.T) {
	run(t, func(f *fixture) {
		f.track("")
		chain := f.issue(23 * time.Hour)
		f.with(func() { f.outage = errors.New("the server is down") })
		f.sleep(23*time.Hour + maxJitter + overdueAfter)
		f.want("overdue_for_refresh", 1, "CertificateOverdueForRefresh")
		f.sleep(time.Hour)
		f.want("expired", 1, "CertificateOverdueForRefresh", "CertificateExpired")
		f.wantChain(chain)
		f.with(func() { f.outage = nil })
		f.sleep(10 * time.Second)
		f.wantChain(f.issue(time.Hour))
		f.want("fresh", 2, "CertificateOverdueForRefresh", "CertificateExpired")
	})
}

func TestADeletedOrFailedRequestIsRepeatedAndADeniedOneIsNot(t *testing.T) {
	run(t, func(f *fixture) {
		f.track("")
		f.send(watch.Deleted, certificatesv1.PodCertificateRequestStatus{})
		f.sleep(time.Second)
		f.want("not_yet_issued", 2)
		f.refuse("Failed")
		f.wantError(`shop/req-2 failed, reason="Policy"`)
		f.sleep(time.Minute - time.Second)
		f.want("failed", 2, "Failed")
		f.sleep(time.Second)
		f.refuse("Denied")
		f.sleep(24 * time.Hour)
		f.wantError(`shop/req-3 was denied, reason="Policy"`)
		f.want("denied", 3, "Failed", "Denied")
	})
}

func TestADeniedRenewalLeavesThePodItsCertificate(t *testing.T) {
	run(t, func(f *fixture) {
		f.track("")
		chain := f.issue(time.Hour)
		f.sleep(time.Hour + maxJitter)
		f.refuse("Denied")
		f.sleep(24 * time.Hour)
		f.wantChain(chain)
		f.want("denied", 2, "Denied", "CertificateOverdueForRefresh", "CertificateExpired")
	})
}

func TestACertificateThatIsDueAtOnceCausesNoLoop(t *testing.T) {
	run(t, func(f *fixture) {
		f.track("")
		f.issue(-time.Hour)
		f.sleep(minAge - time.Second)
		f.want("fresh", 1)
	})
}

func TestARestartUsesTheFilesUntilHalfOfTheirLife(t *testing.T) {
	run(t, func(before *fixture) {
		before.track("")
		chain := before.issue(20 * time.Hour)
		key := before.wantChain(chain)
		before.Forget(before.pod.UID)

		f := newFixture(before.t)
		if f.track(key + chain); f.wantChain(chain) != key {
			f.t.Error("the key changed")
		}
		f.sleep(12*time.Hour - time.Second)
		f.want("fresh", 0)
		f.sleep(maxJitter + time.Second)
		f.want("fresh", 1)

		for _, unusable := range []string{key, chain, key + f.issue(time.Hour), key + chain[:100]} {
			f := newFixture(before.t)
			f.track(unusable)
			f.want("not_yet_issued", 1)
		}

		f.sleep(12 * time.Hour)
		expired := newFixture(before.t)
		expired.track(key + chain)
		expired.want("expired", 1, "CertificateExpired")
	})
}

func TestASpecThatCannotBeServedIsNamed(t *testing.T) {
	run(t, func(f *fixture) {
		f.spec.KeyType = "MLDSA44"
		for i := range maxPerPod + 1 {
			f.Track(f.t.Context(), f.pod, fmt.Sprint(i), f.spec, func() []byte { return nil })
		}
		f.track("")
		f.wantError("more than 64 podCertificate sources")
		f.Forget(f.pod.UID)
		f.track("")
		f.wantError(`keyType "MLDSA44"`)
	})
}

func TestEachKeyTypeProvesPossession(t *testing.T) {
	digest := sha256.Sum256([]byte("uid"))
	for keyType, bits := range map[string]int{"RSA3072": 3072, "RSA4096": 4096, "ECDSAP256": 256, "ECDSAP384": 384, "ECDSAP521": 521, "ED25519": 256} {
		key, err := generateKey(keyType)
		must(t, err)
		proof, err := prove(key, "uid")
		must(t, err)
		public, err := x509.ParsePKIXPublicKey(proof.PKIXPublicKey)
		must(t, err)
		var valid bool
		switch public := public.(type) {
		case *rsa.PublicKey:
			valid = public.N.BitLen() == bits && rsa.VerifyPSS(public, crypto.SHA256, digest[:], proof.ProofOfPossession, nil) == nil
		case *ecdsa.PublicKey:
			valid = public.Params().BitSize == bits && ecdsa.VerifyASN1(public, digest[:], proof.ProofOfPossession)
		case ed25519.PublicKey:
			valid = ed25519.Verify(public, []byte("uid"), proof.ProofOfPossession)
		}
		if !valid {
			t.Errorf("%s: the size or the proof is wrong", keyType)
		}
	}
}
