/* What the pool takes from the system: threads, a place to sleep, and a clock. */
#ifndef HDCC_THREADS_H
#define HDCC_THREADS_H

#include "integers.h"

static void serve(void *argument); /* what each thread does */

#ifdef _WIN32
typedef HANDLE thread_handle;
typedef SRWLOCK mutex;
typedef CONDITION_VARIABLE condition;
#define NEW_MUTEX ((mutex)SRWLOCK_INIT)
#define NEW_CONDITION ((condition)CONDITION_VARIABLE_INIT)

static void lock_mutex(mutex *m) { AcquireSRWLockExclusive(m); }
static void unlock_mutex(mutex *m) { ReleaseSRWLockExclusive(m); }
static void sleep_on(condition *c, mutex *m) { SleepConditionVariableSRW(c, m, INFINITE, 0); }
static void broadcast(condition *c) { WakeAllConditionVariable(c); }
static void destroy_both(condition *c, mutex *m) { (void)c, (void)m; }
static void yield_core(void) { SwitchToThread(); }
static int this_process(void) { return (int)GetCurrentProcessId(); }

static int64_t nanoseconds(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
  return ticks.QuadPart / rate.QuadPart * 1000000000 +
         ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

static DWORD WINAPI run_thread(void *argument) { return serve(argument), 0; }

static bool start_thread(thread_handle *thread, void *argument) {
  return (*thread = CreateThread(NULL, 0, run_thread, argument, 0, NULL)) != NULL;
}

static void join_thread(thread_handle thread) {
  WaitForSingleObject(thread, INFINITE);
  CloseHandle(thread);
}

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

typedef pthread_t thread_handle;
typedef pthread_mutex_t mutex;
typedef pthread_cond_t condition;
#define NEW_MUTEX ((mutex)PTHREAD_MUTEX_INITIALIZER)
#define NEW_CONDITION ((condition)PTHREAD_COND_INITIALIZER)

static void lock_mutex(mutex *m) { pthread_mutex_lock(m); }
static void unlock_mutex(mutex *m) { pthread_mutex_unlock(m); }
static void sleep_on(condition *c, mutex *m) { pthread_cond_wait(c, m); }
static void broadcast(condition *c) { pthread_cond_broadcast(c); }
static void destroy_both(condition *c, mutex *m) {
  pthread_cond_destroy(c);
  pthread_mutex_destroy(m);
}
static void yield_core(void) { sched_yield(); }
static int this_process(void) { return getpid(); }

static int64_t nanoseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void *run_thread(void *argument) { return serve(argument), NULL; }

/* It takes no signal, so that they all go to the caller's threads. */
static bool start_thread(thread_handle *thread, void *argument) {
  sigset_t all, callers;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &callers);
  const bool started = !pthread_create(thread, NULL, run_thread, argument);
  pthread_sigmask(SIG_SETMASK, &callers, NULL);
  return started;
}

static void join_thread(thread_handle thread) { pthread_join(thread, NULL); }
#endif

#endif
