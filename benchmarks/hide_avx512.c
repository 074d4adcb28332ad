/* Makes a process see a CPU that has AVX2 and nothing later, for engines that obey no variable.
 *
 *     cc -shared -fPIC -o /tmp/hide_avx512.so benchmarks/hide_avx512.c
 *     LD_PRELOAD=/tmp/hide_avx512.so python -m benchmarks engines
 *
 * Linux can make the CPUID instruction trap, if /proc/cpuinfo lists cpuid_fault. The handler
 * below then answers in its place. The setting ends with the process.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer_cpuid(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || *(unsigned short *)registers[REG_RIP] != 0xa20f) {
        signal(number, SIG_DFL); /* a real crash, which happens again on return */
        return;
    }
    unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, part, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && part == 0) { /* the bits of AVX-512, GFNI and AMX */
        b &= ~0xdc230000u;
        c &= ~0x00005942u;
        d &= ~0x03c0010cu;
    }
    if (leaf == 7 && part == 1) /* AVX-VNNI, bfloat16, AVX10 and other late additions */
        a = d = 0;
    registers[REG_RAX] = a;
    registers[REG_RBX] = b;
    registers[REG_RCX] = c;
    registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
    struct sigaction action = {.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO};
    if (sigaction(SIGSEGV, &action, NULL) || allow_cpuid(0)) {
        perror("this machine cannot trap CPUID");
        exit(1);
    }
}
